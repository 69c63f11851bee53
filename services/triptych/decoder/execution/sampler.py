"""Samples each request's next token on the CPU. It is also the reference for `gpu_sampler.py`.

A token depends only on its logits, the request's seed and the tokens so far, never on the rest of the batch.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from triptych.core.errors import InternalError, RequestError, invalid
from triptych.core.sampling import Logprobs
from triptych.decoder.execution.logits_processors import LOGITS_PROCESSORS, SamplingContext

MIN_TEMPERATURE = 1e-5
"""Below this temperature sampling is greedy, since dividing by it would only overflow."""
MAX_TEMPERATURE = 1e30
MIN_LOGPROB = -9999.0
"""The log-probability reported for a banned token, since JSON has no infinity."""


class SampledToken(NamedTuple):
    token_id: int
    logprobs: Logprobs | None


class SamplingState:
    """One request's sampling parameters, logits processors and number of output tokens."""

    def __init__(self, context: SamplingContext) -> None:
        self.params = context.params
        self.processors = {kind: kind(context) for kind in LOGITS_PROCESSORS if kind.is_needed(self.params)}
        self._num_output_tokens = 0

    @property
    def no_speech_token_id(self) -> int | None:
        """The token whose raw log-probability is to be reported. Only the first position has one."""
        return None if self._num_output_tokens else self.params.no_speech_token_id

    def advance(self, token_id: int) -> None:
        """Takes `token_id` as the request's next output token."""
        self._num_output_tokens += 1
        for processor in self.processors.values():
            processor.advance(token_id)

    def uniform(self) -> float:
        """Returns the next token's random number in (0, 1], a hash of the seed and the token's index."""
        seed_and_index = struct.pack("<qq", self.params.seed, self._num_output_tokens)
        digest = hashlib.blake2b(seed_and_index, digest_size=6).digest()
        return (int.from_bytes(digest) + 1) / 2**48


def apply_logits_processors(
    states: Sequence[SamplingState], logits: Tensor, *, before_logprobs: bool
) -> dict[int, Exception]:
    """Applies the processors that come before log-probabilities are taken, or those that come after.

    `logits` is float32 [len(states), vocab_size]. Returns the error of each row whose processor failed.
    """
    errors: dict[int, Exception] = {}
    for kind in LOGITS_PROCESSORS:
        if kind.precedes_logprobs != before_logprobs:
            continue
        processors = {
            row: state.processors[kind] for row, state in enumerate(states) if kind in state.processors
        }
        if processors:
            errors |= kind.apply_batch(processors, logits)
    return errors


def sample_on_cpu(states: Sequence[SamplingState], logits: Tensor) -> list[SampledToken | Exception]:
    """Returns a token or an error for each row of [len(states), vocab_size] logits, which it overwrites.

    The caller advances the states.
    """
    logits = logits.float()
    rows = logits.numpy()
    no_speech_logprobs = [
        0.0 if state.no_speech_token_id is None else float(_log_softmax(row)[state.no_speech_token_id])
        for state, row in zip(states, rows, strict=True)
    ]
    errors = apply_logits_processors(states, logits, before_logprobs=True)
    all_logprobs = [
        None if state.params.logprobs is None else _log_softmax(row)
        for state, row in zip(states, rows, strict=True)
    ]
    errors |= apply_logits_processors(states, logits, before_logprobs=False)

    results: list[SampledToken | Exception] = []
    for index, (state, row, logprobs) in enumerate(zip(states, rows, all_logprobs, strict=True)):
        best_token_id = int(row.argmax())
        # argmax stops at the first NaN, so this one check covers the row.
        if index in errors or not np.isfinite(row[best_token_id]):
            results.append(errors.get(index) or not_finite_error(state, row[best_token_id]))
            continue
        token_id = _sample_row(state, row, best_token_id)
        reported = None
        if logprobs is not None:
            reported = _gather_logprobs(
                logprobs, token_id, state.params.logprobs or 0, no_speech_logprobs[index]
            )
        results.append(SampledToken(token_id, reported))
    return results


def not_finite_error(state: SamplingState, best_logit: float) -> RequestError:
    """Returns the error of a request whose best logit, after its processors, is not finite."""
    if state.params.bad_words and best_logit == -np.inf:
        return invalid("bad_words", "they ban every token that the other parameters allow next")
    return InternalError("the model's logits are not finite for this request")


def _sample_row(state: SamplingState, logits: NDArray[np.float32], best_token_id: int) -> int:
    """Applies temperature, top-k, min-p and top-p to one row, and draws a token."""
    params = state.params
    if params.temperature < MIN_TEMPERATURE:
        return best_token_id
    if 0 < params.top_k < len(logits):
        kth_logit = np.partition(logits, -params.top_k)[-params.top_k]
        logits[logits < kth_logit] = -np.inf
    # These are probabilities relative to the best token's, which has the weight 1.
    weights = np.exp((logits - logits[best_token_id]) / min(params.temperature, MAX_TEMPERATURE))
    if params.min_p:
        weights[weights < params.min_p] = 0
    if params.top_p < 1:
        descending = np.sort(weights)[::-1]
        min_weight = descending[_inverse_cdf(descending, params.top_p)]
        weights[weights < min_weight] = 0
    return _inverse_cdf(weights, state.uniform())


def _inverse_cdf(weights: NDArray[np.float32], fraction: float) -> int:
    """Returns the first index at which the cumulative sum reaches `fraction` of the total."""
    cumulative = weights.cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(fraction * cumulative[-1]))


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    # A row that is not finite is reported as an error once it is sampled.
    with np.errstate(invalid="ignore"):
        shifted: NDArray[np.float32] = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted.clip(min=MIN_LOGPROB)


def _gather_logprobs(
    logprobs: NDArray[np.float32], token_id: int, num_top: int, no_speech: float
) -> Logprobs:
    """Picks from a row of log-probabilities the sampled token's and the `num_top` highest."""
    top_ids = np.argpartition(logprobs, -num_top)[-num_top:] if num_top else np.empty(0, np.int64)
    top_ids = top_ids[np.lexsort((top_ids, -logprobs[top_ids]))]
    return Logprobs(float(logprobs[token_id]), top_ids.tolist(), logprobs[top_ids].tolist(), no_speech)
