"""A service's end of the socket that connects it to the launcher, `triptych serve`.

The service sends a heartbeat byte every second, and the text of a fatal error before it exits. The launcher
sends nothing, so a read returns only when the launcher has exited. `ServiceProcess` holds the other end.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import threading

LAUNCHER_ENV_VAR = "_TRIPTYCH_LAUNCHER"
"""The variable that holds `FD:DIR`: the socket's file descriptor and the launcher's temporary folder."""
HEARTBEAT = b"\0"
HEARTBEAT_INTERVAL_SECONDS = 1


def attach_to_launcher() -> socket.socket | None:
    """Returns the socket to the launcher, or None if this service was started by itself.

    From then on, this process exits as soon as the launcher does, even if the launcher is killed.
    """
    if LAUNCHER_ENV_VAR not in os.environ:
        return None
    fd, _, temp_dir = os.environ.pop(LAUNCHER_ENV_VAR).partition(":")
    launcher_socket = socket.socket(fileno=int(fd))

    def exit_with_launcher() -> None:
        try:
            launcher_socket.recv(1)
            # The launcher is gone, and can no longer remove its folder.
            shutil.rmtree(temp_dir, ignore_errors=True)
        finally:
            os._exit(1)

    threading.Thread(target=exit_with_launcher, name="launcher-monitor", daemon=True).start()
    return launcher_socket


def send_heartbeats(launcher_socket: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
    """Sends a heartbeat and schedules the next on `loop`, so that they stop if the event loop hangs."""
    with contextlib.suppress(OSError):
        launcher_socket.send(HEARTBEAT, socket.MSG_DONTWAIT)
    loop.call_later(HEARTBEAT_INTERVAL_SECONDS, send_heartbeats, launcher_socket, loop)
