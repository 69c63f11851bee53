"""Chooses a token from a row of logits. The choice depends on nothing but the row, the seed and the index."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from triptych.core.errors import InternalError
from triptych.core.sampling import SamplingParams

Logits = NDArray[np.float32]
GREEDY_BELOW = 1e-5
"""Dividing by a smaller temperature would only overflow."""


class Sampler:
    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._biased = np.array(list(params.logit_bias), np.int64)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)
        self._rules = [(rule, np.array(rule.token_ids, np.int64)) for rule in params.rules]

    def choose(self, logits: Logits, index: int) -> int:
        """The output token numbered `index`. Overwrites `logits`."""
        params = self._params
        if params.logit_bias:
            logits[self._biased] += self._biases
        for rule, tokens in self._rules:
            if rule.start <= index < rule.end:
                if rule.choose:
                    return int(tokens[_likeliest(logits[tokens])])
                logits[tokens] = -np.inf
        best = _likeliest(logits)
        if params.temperature < GREEDY_BELOW:
            return best
        if 0 < params.top_k < len(logits):
            logits[logits < np.partition(logits, -params.top_k)[-params.top_k]] = -np.inf
        weights = np.exp((logits - logits[best]) / min(params.temperature, 1e30))
        if params.top_p < 1:
            descending = np.sort(weights)[::-1]
            weights[weights < descending[_reach(descending, params.top_p)]] = 0
        return _reach(weights, _draw(params.seed, index))


def _likeliest(logits: Logits) -> int:
    best = int(logits.argmax())
    # argmax stops at the first NaN, so this one check covers the row.
    if not np.isfinite(logits[best]):
        raise InternalError("the model's logits are not finite for this request")
    return best


def _reach(weights: Logits, share: float) -> int:
    """The first index at which the running sum reaches `share` of the whole."""
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted(share * sums[-1]))


def _draw(seed: int, index: int) -> float:
    """Uniform over (0, 1]."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, index), digest_size=6).digest()
    return (int.from_bytes(digest) + 1) / 2**48
