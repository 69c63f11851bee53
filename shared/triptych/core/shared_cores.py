"""Lets the decoders on a machine see that an encoder is using its cores.

The sign is a shared lock on a file, so it goes away with an encoder that dies.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from triptych.core.errors import StartupError


class SharedCores:
    def __init__(self, path: str | None) -> None:
        """With no path, the cores are taken to be this stage's alone."""
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600) if path else None
        except OSError as error:
            raise StartupError(f"--shared-cores-file: cannot open {path}: {error.strerror}") from None

    @contextmanager
    def encoding(self) -> Iterator[None]:
        self._try(fcntl.LOCK_SH)
        try:
            yield
        finally:
            self._try(fcntl.LOCK_UN)

    def is_encoding(self) -> bool:
        return not (self._try(fcntl.LOCK_EX) and self._try(fcntl.LOCK_UN))

    def _try(self, operation: int) -> bool:
        # It is only a hint, so nobody waits for it: a frozen decoder must not stop the encoders.
        try:
            if self._file is not None:
                fcntl.flock(self._file, operation | fcntl.LOCK_NB)
        except OSError:
            return False
        return True
