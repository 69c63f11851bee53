"""Tells a loop that is idle or busy from one that is stuck or dead."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_GAP_SECONDS = 1


class PauseAwareClock:
    """Stands still while its process does, as in a paused container. It must be read often."""

    def __init__(self) -> None:
        self._seconds = self._read_at = time.monotonic()
        self._lock = threading.Lock()

    def now(self) -> float:
        with self._lock:
            before, self._read_at = self._read_at, time.monotonic()
            self._seconds += min(self._read_at - before, _LONGEST_GAP_SECONDS)
            return self._seconds


class Watchdog:
    def __init__(self, step_timeout: float) -> None:
        self.cause_of_death = ""
        self._step_timeout, self._clock = step_timeout, PauseAwareClock()
        self._busy_since: float | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        self._busy_since = self._clock.now()
        try:
            yield
        finally:
            self._busy_since = None

    def die(self, cause: str) -> None:
        self.cause_of_death = self.cause_of_death or cause

    @property
    def healthy(self) -> bool:
        since = self._busy_since
        return not self.cause_of_death and (since is None or self._clock.now() - since < self._step_timeout)
