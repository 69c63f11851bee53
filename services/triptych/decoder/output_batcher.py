"""Batches the tokens of steps that follow each other quickly into one message for each request.

A message to the client wakes three processes, whose CPU caches the model has just emptied, and costs a fifth
of a small model's step. Nobody reads a hundred updates a second.
"""

import math
from collections.abc import Callable

from triptych.core.errors import RequestError
from triptych.decoder.engine import EngineOutputs
from triptych.decoder.scheduling.output import TokenOutput


class OutputBatcher:
    """Holds outputs back until `interval` seconds have passed since the last were sent."""

    def __init__(self, interval: float, send: Callable[[EngineOutputs], object]) -> None:
        self._interval = interval
        self._send = send
        self._pending: list[TokenOutput] = []
        self._last_send_time = -math.inf

    def add(self, step: EngineOutputs, now: float) -> None:
        """Takes a step's outputs. A first token, a last token or an error is sent at once."""
        self._pending += step.outputs
        is_urgent = step.errors or any(output.is_first or output.finish_reason for output in step.outputs)
        if is_urgent or now - self._last_send_time >= self._interval:
            self._send_pending(step.errors, now)

    def flush(self, now: float) -> None:
        """Sends whatever is being held back."""
        if self._pending:
            self._send_pending({}, now)

    def _send_pending(self, errors: dict[int, RequestError], now: float) -> None:
        self._send(EngineOutputs(self._pending, errors))
        self._pending = []
        self._last_send_time = now
