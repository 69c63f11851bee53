"""Tells a loop that is idle or busy from one that is stuck or dead."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Watchdog:
    def __init__(self, step_timeout: float) -> None:
        self.cause_of_death = ""
        self._step_timeout = step_timeout
        self._busy_since: float | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        self._busy_since = time.monotonic()
        try:
            yield
        finally:
            self._busy_since = None

    def die(self, cause: str) -> None:
        self.cause_of_death = self.cause_of_death or cause

    @property
    def healthy(self) -> bool:
        since = self._busy_since
        return not self.cause_of_death and (since is None or time.monotonic() - since < self._step_timeout)
