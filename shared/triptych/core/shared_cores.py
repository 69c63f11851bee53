"""Lets the decoders on a machine see that an encoder is using the same CPU cores."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from triptych.core.errors import StartupError


class SharedCores:
    """A cross-process flag that is set while any encoder runs its tower on the shared cores.

    The flag is a shared `flock` on the file at `path`, so the kernel clears it if an encoder dies.
    Without a path, the stage has its cores to itself and the flag is never set.
    """

    def __init__(self, path: str | None) -> None:
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600) if path else None
        except OSError as error:
            raise StartupError(f"--shared-cores-file: cannot open {path}: {error.strerror}") from None

    @contextmanager
    def encoding(self) -> Iterator[None]:
        """Sets the flag for the length of the block. An encoder wraps each tower pass in it."""
        self._try_flock(fcntl.LOCK_SH)
        try:
            yield
        finally:
            self._try_flock(fcntl.LOCK_UN)

    def is_encoding(self) -> bool:
        """Returns whether an encoder has set the flag, which makes an exclusive lock fail."""
        is_free = self._try_flock(fcntl.LOCK_EX) and self._try_flock(fcntl.LOCK_UN)
        return not is_free

    def _try_flock(self, operation: int) -> bool:
        """Applies a `flock` operation without blocking, and returns whether it succeeded."""
        if self._fd is None:
            return True
        # The flag is only a hint, so nobody waits for the lock: a hung decoder must not block the encoders.
        try:
            fcntl.flock(self._fd, operation | fcntl.LOCK_NB)
        except OSError:
            return False
        return True
