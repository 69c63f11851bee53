"""Lets the decoders on a machine see that encoders are using the same CPU cores, and how many of them."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from triptych.core.errors import StartupError
from triptych.core.machine import usable_cores
from triptych.core.settings import Settings


class SharedCores:
    """Cross-process locks on the file at `path`, which encoders hold while they run their towers.

    A busy encoder holds a shared `flock` on the file, and locks one byte of it for each of its threads. The
    kernel releases both if the encoder dies. Without a path, the stage has its cores to itself.
    """

    def __init__(self, path: str | None, num_threads: int | None = None) -> None:
        """`num_threads` is this stage's number of threads for arithmetic, by default one for each core."""
        self._num_cores = usable_cores()
        self.num_threads = num_threads or self._num_cores
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600) if path else None
        except OSError as error:
            raise StartupError(f"--shared-cores-file: cannot open {path}: {error.strerror}") from None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Returns a stage's view of the cores. A stage on a GPU does not compete for them."""
        return cls(None if settings.is_on_gpu else settings.shared_cores_file, settings.threads)

    @contextmanager
    def encoding(self) -> Iterator[None]:
        """Holds the locks for the length of the block. An encoder wraps its tower passes in it."""
        locked_bytes: list[int] = []
        for offset in range(self._num_cores):
            if len(locked_bytes) < self.num_threads and self._try_lock(fcntl.LOCK_EX, offset):
                locked_bytes.append(offset)
        self._try_lock(fcntl.LOCK_SH)
        try:
            yield
        finally:
            self._try_lock(fcntl.LOCK_UN)
            for offset in locked_bytes:
                self._try_lock(fcntl.LOCK_UN, offset)

    def is_encoding(self) -> bool:
        """Returns whether any encoder is busy, which makes an exclusive lock on the file fail."""
        is_free = self._try_lock(fcntl.LOCK_EX) and self._try_lock(fcntl.LOCK_UN)
        return not is_free

    def would_slow_encoders(self, num_threads: int) -> bool:
        """Returns whether this many threads would need cores that busy encoders are using."""
        if not self.is_encoding():
            return False
        if num_threads >= self._num_cores:
            return True
        num_free_cores = sum(
            self._try_lock(fcntl.LOCK_SH, offset) and self._try_lock(fcntl.LOCK_UN, offset)
            for offset in range(self._num_cores)
        )
        # An encoder of an older release locks no bytes, and may use any number of cores.
        return num_threads > num_free_cores or num_free_cores == self._num_cores

    def _try_lock(self, operation: int, offset: int | None = None) -> bool:
        """Locks or unlocks the file, or its byte at `offset`, and returns whether that succeeded."""
        if self._fd is None:
            return True
        # The locks are only hints, so nobody waits for one: a hung decoder must not block the encoders.
        flags = operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB
        try:
            if offset is None:
                fcntl.flock(self._fd, flags)
            else:
                fcntl.lockf(self._fd, flags, 1, offset)
        except OSError:
            return False
        return True
