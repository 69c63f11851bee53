"""Divides a request's time among its phases, and ends a request that has waited too long to start."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum


class Phase(IntEnum):
    """What one part of a request is doing. The whole request is in the highest phase that a part is in."""

    FETCH = 0
    ENCODER_QUEUE = 1
    QUEUE = 2
    PREPROCESS = 3
    ENCODE = 4
    PREFILL = 5
    DECODE = 6


_DECODER_PHASES = (Phase.QUEUE, Phase.PREFILL, Phase.DECODE)


class Timeline:
    """The seconds that one request has spent in each phase. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self.start_time = time.monotonic()
        self.phase = Phase.PREPROCESS
        """The phase of the whole request, which is PREPROCESS while no part has one."""
        self._seconds = dict.fromkeys(Phase, 0.0)
        self._num_parts: Counter[Phase] = Counter()
        self._last_change_time = self.start_time
        self._started_phases: set[Phase] = set()
        self._timeout: asyncio.Timeout | None = None
        self._max_queue_seconds = 0.0

    @property
    def is_in_decoder(self) -> bool:
        """Whether a decoder counts a part of the request among its waiting or running ones."""
        return any(self._num_parts[phase] for phase in _DECODER_PHASES)

    def seconds(self) -> dict[str, float]:
        """Returns the time so far of each phase, by its name in lower case, and their "total"."""
        self._advance()
        by_name = {phase.name.lower(): seconds for phase, seconds in self._seconds.items()}
        return by_name | {"total": self._last_change_time - self.start_time}

    def limit_queue_time(self, timeout: asyncio.Timeout | None, seconds: float = 0) -> None:
        """Makes `timeout` expire once the request has waited so long for a stage that has not begun on it."""
        self._timeout = timeout
        self._max_queue_seconds = seconds

    @contextmanager
    def part(self, phase: Phase) -> Iterator["Part"]:
        """Adds a part of the request, such as one item or one choice, for the length of the block."""
        part = Part(self, phase)
        self.move_part(None, phase)
        try:
            yield part
        finally:
            self.move_part(part.phase, None)

    def move_part(self, old: Phase | None, new: Phase | None) -> None:
        self._advance()
        if old is not None:
            self._num_parts[old] -= 1
        if new is not None:
            self._num_parts[new] += 1
            self._started_phases.add(new)
        self.phase = max(+self._num_parts, default=Phase.PREPROCESS)
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._deadline())

    def _advance(self) -> None:
        now = time.monotonic()
        self._seconds[self.phase] += now - self._last_change_time
        self._last_change_time = now

    def _deadline(self) -> float | None:
        """Returns the event loop's time at which the current wait is too long, or None if it has no limit."""
        first_work = {Phase.ENCODER_QUEUE: Phase.ENCODE, Phase.QUEUE: Phase.PREFILL}.get(self.phase)
        if first_work is None or max(self._started_phases) >= first_work:
            return None
        waited = self._seconds[Phase.ENCODER_QUEUE] + self._seconds[Phase.QUEUE]
        if Phase.ENCODE in self._started_phases:
            # Turns that other requests took between this one's items do not count.
            waited = self._seconds[Phase.QUEUE]
        return asyncio.get_running_loop().time() + self._max_queue_seconds - waited


class Part:
    """One of a request's concurrent calls to another stage."""

    def __init__(self, timeline: Timeline, phase: Phase) -> None:
        self.phase = phase
        self._timeline = timeline

    def move_to(self, phase: Phase) -> None:
        if phase is not self.phase:
            self._timeline.move_part(self.phase, phase)
            self.phase = phase
