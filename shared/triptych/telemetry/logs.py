"""One line a message, on standard error, saying which process wrote it."""

import logging


def start_logging(process: str, level: str) -> None:
    prefix = process.replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s {prefix}: %(message)s", datefmt="%H:%M:%S", force=True)
    # Libraries stay at warnings: at their own `info` they would log every probe and download.
    logging.getLogger("triptych").setLevel(level.upper())
