"""The socket between `triptych serve` and a child. It carries last words, and closes with either."""

import os
import shutil
import socket
import threading
from pathlib import Path

VARIABLE = "_TRIPTYCH_LIFELINE_FD"


def hold_lifeline(uds: str | None) -> socket.socket | None:
    """In a child, ends the process as soon as the launcher is gone, however it went."""
    if VARIABLE not in os.environ:
        return None
    lifeline = socket.socket(fileno=int(os.environ.pop(VARIABLE)))

    def wait() -> None:
        try:
            lifeline.recv(1)
            if uds:
                # The launcher made this folder, and can no longer remove it.
                shutil.rmtree(Path(uds).parent, ignore_errors=True)
        finally:
            os._exit(1)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()
    return lifeline
