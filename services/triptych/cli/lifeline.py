"""The socket between `triptych serve` and a child. It carries last words, and closes with either."""

import os
import shutil
import socket
import threading

VARIABLE = "_TRIPTYCH_LIFELINE"
"""The socket's descriptor, a colon and the launcher's temporary folder."""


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
