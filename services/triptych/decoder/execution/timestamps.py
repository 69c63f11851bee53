"""Holds a transcript to its form: text between pairs of timestamps that never go back."""

import numpy as np
from numpy.typing import NDArray

from triptych.core.sampling import TimestampRule


class Timestamps:
    def __init__(self, rule: TimestampRule) -> None:
        self._rule = rule
        self._tokens: list[int] = []
        self._latest = rule.timestamp_begin

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._latest = max(self._latest, token)

    @property
    def timestamp_begin(self) -> int | None:
        """None until the transcript begins."""
        return self._rule.timestamp_begin if len(self._tokens) >= self._rule.start else None

    def constrain(self, logits: NDArray[np.float32]) -> None:
        if (first := self.timestamp_begin) is None:
            return
        rule = self._rule
        recent = [token >= first for token in self._tokens[rule.start :][-2:]]
        if not recent:
            logits[:first] = logits[first + rule.max_initial_timestamp_index + 1 :] = -np.inf
        elif all(recent):
            logits[first:] = -np.inf
        elif recent[-1]:
            # A segment has closed: the next opens, or the transcript ends.
            logits[: rule.eos_token_id] = logits[first : self._latest] = -np.inf
        else:
            logits[first : self._latest + 1] = -np.inf
