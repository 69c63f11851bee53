"""Detects that a stage's worker thread has died, or has made no progress for too long."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MAX_TICK_SECONDS = 1
"""The most that a `PauseAwareClock` advances between two readings."""


class PauseAwareClock:
    """A monotonic clock that leaves out the time for which its process was paused, as a container can be.

    Any long gap between two readings counts as a pause, so the clock must be read at least once a second.
    """

    def __init__(self) -> None:
        self._last_read_time = time.monotonic()
        self._seconds = self._last_read_time
        self._lock = threading.Lock()

    def now(self) -> float:
        """Returns the clock's time in seconds."""
        with self._lock:
            read_time = time.monotonic()
            self._seconds += min(read_time - self._last_read_time, _MAX_TICK_SECONDS)
            self._last_read_time = read_time
            return self._seconds


class Watchdog:
    """The health of a worker thread. The worker reports its steps, and the server polls `is_healthy`."""

    def __init__(self, step_timeout: float, get_progress: Callable[[], int] = lambda: 0) -> None:
        """`get_progress` returns a number that changes while a step advances, as `Kernels.progress` does."""
        self.fatal_error = ""
        """The first fatal error that was reported to `fail`. It is empty until then."""
        self._step_timeout = step_timeout
        self._finished_step_seconds = 0.0
        self._get_progress = get_progress
        self._clock = PauseAwareClock()
        self._step_start_time: float | None = None
        self._progress = get_progress()
        self._progress_time = self._clock.now()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Marks the block as one step, which may not go `step_timeout` seconds without progress."""
        start_time = self._clock.now()
        self._step_start_time = start_time
        try:
            yield
        finally:
            self._step_start_time = None
            self._finished_step_seconds += self._clock.now() - start_time

    def busy_seconds(self) -> float:
        """Returns the time spent in steps that have ended."""
        return self._finished_step_seconds

    def fail(self, cause: str) -> None:
        """Marks the worker as permanently failed. Only the first cause is kept."""
        self.fatal_error = self.fatal_error or cause

    @property
    def is_healthy(self) -> bool:
        """Whether the worker has not failed, and is either idle or making progress."""
        # Read once, because the worker's thread may clear it at any moment.
        start_time = self._step_start_time
        if self.fatal_error:
            return False
        if start_time is None:
            return True
        now = self._clock.now()
        progress = self._get_progress()
        if progress != self._progress:
            self._progress = progress
            self._progress_time = now
        return now - max(start_time, self._progress_time) < self._step_timeout
