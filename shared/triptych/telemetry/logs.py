"""One line a message, on standard error, saying which process wrote it."""

import logging
import traceback
from typing import Any


class _DiscreetFormatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        """Leaves out an exception's message, which may quote a prompt."""
        kind, _, frames = ei
        return f"Traceback (most recent call last):\n{''.join(traceback.format_tb(frames))}{kind.__name__}"


def start_logging(process: str, level: str) -> None:
    prefix = process.replace("%", "%%")
    formatter = logging.Formatter if level == "debug" else _DiscreetFormatter
    handler = logging.StreamHandler()
    handler.setFormatter(formatter(f"%(asctime)s {prefix}: %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    # Libraries stay at warnings: at their own `info` they would log every probe and download.
    logging.getLogger("triptych").setLevel(level.upper())
