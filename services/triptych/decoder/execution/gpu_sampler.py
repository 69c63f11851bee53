"""Samples a whole batch on the GPU, as `sampler.py` does row by row. The host waits once, for the results."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.core.sampling import Logprobs
from triptych.decoder.execution.sampler import (
    MAX_TEMPERATURE,
    MIN_LOGPROB,
    MIN_TEMPERATURE,
    SampledToken,
    SamplingState,
    apply_logits_processors,
    not_finite_error,
)
from triptych.kernels.transfer import to_device
from triptych.models.planning.memory_plan import SAMPLER_BATCH_SIZE


def sample_on_gpu(states: Sequence[SamplingState], logits: Tensor) -> list[SampledToken | Exception]:
    """Returns a token or an error for each row of [len(states), vocab_size] logits, which it overwrites.

    The caller advances the states.
    """
    num_logprobs = [state.params.logprobs for state in states if state.params.logprobs is not None]
    max_num_logprobs = max(num_logprobs, default=None)
    errors: dict[int, Exception] = {}
    packed_parts = []
    for start in range(0, len(states), SAMPLER_BATCH_SIZE):
        part = slice(start, start + SAMPLER_BATCH_SIZE)
        packed, part_errors = _sample_batch(states[part], logits[part].float(), max_num_logprobs)
        packed_parts.append(packed)
        errors |= {start + row: error for row, error in part_errors.items()}
    packed_rows = torch.cat(packed_parts).tolist()
    return [errors.get(row) or _unpack(state, packed_rows[row]) for row, state in enumerate(states)]


def _sample_batch(
    states: Sequence[SamplingState], logits: Tensor, num_logprobs: int | None
) -> tuple[Tensor, dict[int, Exception]]:
    """Returns the results packed into one float64 tensor, and the errors of logits processors by row.

    A row holds the best logit and the sampled token. With `num_logprobs`, it goes on with the no-speech
    log-probability, the sampled token's, the highest ones, and their token ids.
    """
    no_speech_logprobs = None if num_logprobs is None else _no_speech_logprobs(states, logits)
    errors = apply_logits_processors(states, logits, before_logprobs=True)
    logprobs = None if num_logprobs is None else logits.log_softmax(dim=1).clamp_(min=MIN_LOGPROB)
    errors |= apply_logits_processors(states, logits, before_logprobs=False)

    best_logits, token_ids = logits.max(dim=1, keepdim=True)
    random_rows = [row for row, state in enumerate(states) if state.params.temperature >= MIN_TEMPERATURE]
    if random_rows:
        rows = to_device(torch.tensor(random_rows), logits.device)
        token_ids[rows] = _draw([states[row] for row in random_rows], logits[rows] - best_logits[rows])

    columns = [best_logits, token_ids]
    if logprobs is not None and no_speech_logprobs is not None:
        columns += [no_speech_logprobs, logprobs.gather(1, token_ids), *logprobs.topk(num_logprobs or 0)]
    return torch.cat([column.double() for column in columns], dim=1), errors


def _no_speech_logprobs(states: Sequence[SamplingState], logits: Tensor) -> Tensor:
    """Returns [len(states), 1]. The rows of requests that do not ask for one are meaningless."""
    if all(state.no_speech_token_id is None for state in states):
        return logits.new_zeros(len(logits), 1)
    token_ids = to_device(torch.tensor([[state.no_speech_token_id or 0] for state in states]), logits.device)
    return logits.log_softmax(dim=1).gather(1, token_ids).clamp_(min=MIN_LOGPROB)


def _draw(states: Sequence[SamplingState], shifted_logits: Tensor) -> Tensor:
    """Applies temperature, min-p, top-k and top-p, and draws [len(states), 1] tokens.

    In `shifted_logits`, each row's best token has 0.
    """
    vocab_size = shifted_logits.shape[1]
    settings = []
    for state in states:
        params = state.params
        temperature = min(params.temperature, MAX_TEMPERATURE)
        top_k = min(params.top_k or vocab_size, vocab_size)
        settings.append((temperature, params.min_p, top_k, params.top_p, state.uniform()))
    columns = to_device(torch.tensor(settings, dtype=torch.float64), shifted_logits.device).T[..., None]
    temperatures, min_ps, top_ks, top_ps, uniforms = columns

    weights = (shifted_logits / temperatures.float()).exp_()
    weights.masked_fill_(weights < min_ps.float(), 0)
    if any(state.params.top_k or state.params.top_p < 1 for state in states):
        sorted_logits, order = shifted_logits.sort(descending=True)
        kth_logits = sorted_logits.gather(1, top_ks.long() - 1)
        weights.masked_fill_(shifted_logits < kth_logits, 0)
        descending = weights.gather(1, order)
        min_weights = descending.gather(1, _inverse_cdf(descending, top_ps))
        weights.masked_fill_((weights < min_weights) & (top_ps < 1), 0)
    return _inverse_cdf(weights, uniforms)


def _inverse_cdf(weights: Tensor, fractions: Tensor) -> Tensor:
    """Returns each row's first index at which the cumulative sum reaches its fraction of the total."""
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    # A GPU adds in a tree, so the sum may step up at a token of no weight.
    has_reached = (cumulative >= fractions * cumulative[:, -1:]) & (weights > 0)
    is_found, first_index = has_reached.byte().max(dim=1, keepdim=True)
    # A row of NaN reaches nothing, and must still give a valid index.
    return torch.where(is_found > 0, first_index, weights.argmax(dim=1, keepdim=True))


def _unpack(state: SamplingState, packed: list[float]) -> SampledToken | Exception:
    """Reads one row of `_sample_batch`'s result."""
    best_logit, token_id, *packed_logprobs = packed
    if not math.isfinite(best_logit):
        return not_finite_error(state, best_logit)
    num_top = state.params.logprobs
    if num_top is None:
        return SampledToken(int(token_id), None)
    no_speech, chosen, *packed_top = packed_logprobs
    top_logprobs = packed_top[:num_top]
    top_ids = [int(each) for each in packed_top[len(packed_top) // 2 :][:num_top]]
    # Ties are ordered by token id, as on the CPU.
    order = sorted(range(num_top), key=lambda index: (-top_logprobs[index], top_ids[index]))
    logprobs = Logprobs(
        chosen=chosen,
        top_token_ids=[top_ids[index] for index in order],
        top=[top_logprobs[index] for index in order],
        no_speech=0.0 if state.no_speech_token_id is None else no_speech,
    )
    return SampledToken(int(token_id), logprobs)
