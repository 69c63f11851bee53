"""Detects an output that has begun to loop, as vLLM's `repetition_detection` defines it."""

import numpy as np

from triptych.core.errors import invalid
from triptych.core.limits import MAX_PATTERN_SIZE
from triptych.v1.inference_pb2 import RepetitionDetection


def check_repetition_detection(params: RepetitionDetection) -> None:
    """Raises InvalidRequest if the sizes or the count are out of range."""
    if not 0 <= params.min_pattern_size <= params.max_pattern_size <= MAX_PATTERN_SIZE:
        problem = f"give 0 <= min_pattern_size <= max_pattern_size <= {MAX_PATTERN_SIZE}"
        raise invalid("repetition_detection", problem)
    if params.max_pattern_size and params.min_count < 2:
        raise invalid("repetition_detection", f"min_count must be at least 2, not {params.min_count}")


class RepetitionDetector:
    """Counts, for each pattern size, the tokens in a row that equal the token that many places before."""

    def __init__(self, params: RepetitionDetection) -> None:
        self._first_index = max(params.min_pattern_size, 1) - 1
        sizes = np.arange(self._first_index + 1, params.max_pattern_size + 1)
        self._min_run_lengths = sizes * (params.min_count - 1)
        self._run_lengths = np.zeros_like(sizes)
        # The newest token comes first.
        self._recent_token_ids = np.full(params.max_pattern_size, -1)

    def push(self, token_id: int) -> bool:
        """Adds an output token, and returns whether the output now ends in enough copies of a pattern."""
        recent = self._recent_token_ids
        self._run_lengths = (self._run_lengths + 1) * (recent[self._first_index :] == token_id)
        recent[1:] = recent[:-1]
        recent[0] = token_id
        return bool((self._run_lengths >= self._min_run_lengths).any())
