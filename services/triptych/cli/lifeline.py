"""The socket between `triptych serve` and a child. It carries beats and last words."""

import asyncio
import contextlib
import os
import shutil
import socket
import threading

VARIABLE = "_TRIPTYCH_LIFELINE"
"""The socket's descriptor, a colon and the launcher's temporary folder."""
BEAT, BEAT_SECONDS = b"\0", 1


def hold_lifeline() -> socket.socket | None:
    """In a child, ends the process as soon as the launcher is gone, however it went."""
    if VARIABLE not in os.environ:
        return None
    descriptor, _, folder = os.environ.pop(VARIABLE).partition(":")
    lifeline = socket.socket(fileno=int(descriptor))

    def wait() -> None:
        try:
            lifeline.recv(1)
            # The launcher can no longer remove it.
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os._exit(1)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()
    return lifeline


def beat(lifeline: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
    """For as long as the event loop turns."""
    with contextlib.suppress(OSError):
        lifeline.send(BEAT, socket.MSG_DONTWAIT)
    loop.call_later(BEAT_SECONDS, beat, lifeline, loop)
