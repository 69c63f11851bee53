"""Gathers tokens that come in quick succession.

A message to the client wakes three processes, whose caches the model has just emptied, and costs a fifth of
a small model's step. Nobody reads a hundred updates a second.
"""

import math
from collections.abc import Callable

from triptych.core.errors import RequestError
from triptych.decoder.engine import Events
from triptych.decoder.scheduling.plan import Progress


class Outbox:
    def __init__(self, interval: float, deliver: Callable[[Events], object]) -> None:
        self._interval, self._deliver = interval, deliver
        self._held: list[Progress] = []
        self._flushed_at = -math.inf

    def post(self, events: Events, now: float) -> None:
        """A first token, a last token or a failure never waits."""
        self._held += events.progress
        urgent = events.failures or any(each.is_first or each.finish_reason for each in events.progress)
        if urgent or now - self._flushed_at >= self._interval:
            self._send(events.failures, now)

    def flush(self, now: float) -> None:
        if self._held:
            self._send({}, now)

    def _send(self, failures: dict[int, RequestError], now: float) -> None:
        self._deliver(Events(self._held, failures))
        self._held, self._flushed_at = [], now
