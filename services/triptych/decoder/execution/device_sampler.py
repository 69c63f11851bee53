"""What `Sampler` does to one row, done to a whole step's on the device. Only the results come back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from triptych.core.sampling import Logprobs
from triptych.decoder.execution.sampler import (
    GREEDY_BELOW,
    HOTTEST,
    LOWEST_LOGPROB,
    Logits,
    Sample,
    Sampler,
    not_finite,
)
from triptych.kernels.transfer import to_device
from triptych.models.planning.memory_plan import SAMPLED_AT_ONCE


@dataclass
class _Row:
    sampler: Sampler
    ruled: Logits | None = None
    """Like `banned`, 0 or minus infinity for each token."""
    banned: Logits | None = None
    is_settled: bool = False
    """A rule leaves only some tokens, and takes the likeliest."""
    error: Exception | None = None


def sample_on_device(samplers: Sequence[Sampler], logits: Tensor) -> list[Sample | Exception]:
    """No sampler moves on until the device is done, so this can be run again if it raises."""
    count = max((each.params.logprobs for each in samplers if each.params.logprobs is not None), default=None)
    rows, parts = list[_Row](), []
    for part in logits.split(SAMPLED_AT_ONCE):
        rows += (own := [_read(each, part.shape[1]) for each in samplers[len(rows) :][: len(part)]])
        parts.append(_sample(own, part.float(), count))
    return [_conclude(row, result) for row, result in zip(rows, torch.cat(parts).tolist(), strict=True)]


def _sample(rows: Sequence[_Row], logits: Tensor, count: int | None) -> Tensor:
    """For each row: its best logit and its token, then the log-probabilities that `_conclude` reads."""
    samplers = [row.sampler for row in rows]
    watched = None if count is None else _watch(samplers, logits)
    _add_rows(logits, [row.ruled for row in rows])
    _prefer_timestamps(rows, logits)
    scores = None if count is None else logits.log_softmax(1).clamp_(min=LOWEST_LOGPROB)
    _bias_and_penalise(rows, logits)
    _add_rows(logits, [row.banned for row in rows])
    best, tokens = logits.max(1, keepdim=True)
    if hot := [index for index, row in enumerate(rows) if _is_hot(row)]:
        which = _upload(hot, logits, np.int64)
        tokens[which] = _draw([samplers[index] for index in hot], logits[which] - best[which])

    columns = [best, tokens]
    if scores is not None and watched is not None:
        columns += [watched, scores.gather(1, tokens), *scores.topk(count or 0)]
    return torch.cat([each.double() for each in columns], dim=1)


def _read(sampler: Sampler, size: int) -> _Row:
    row = _Row(sampler)
    try:
        if sampler.has_rules:
            row.ruled = ruled = np.zeros(size, np.float32)
            if (choices := sampler.apply_rules(ruled)) is not None:
                row.ruled, row.is_settled = np.full(size, -np.inf, np.float32), True
                row.ruled[choices] = ruled[choices]
        if sampler.has_bans and not row.is_settled:
            row.banned = np.zeros(size, np.float32)
            sampler.ban(row.banned)
    except Exception as error:
        row.error = error
    return row


def _is_hot(row: _Row) -> bool:
    return row.sampler.params.temperature >= GREEDY_BELOW and not row.is_settled


def _upload(values: ArrayLike, beside: Tensor, dtype: type = np.float32) -> Tensor:
    return to_device(torch.from_numpy(np.asarray(values, dtype)), beside.device)


def _add_rows(logits: Tensor, additions: Sequence[Logits | None]) -> None:
    if given := {index: each for index, each in enumerate(additions) if each is not None}:
        logits[_upload(list(given), logits, np.int64)] += _upload(list(given.values()), logits)


def _watch(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    if all(each.no_speech_token_id is None for each in samplers):
        return logits.new_zeros(len(logits), 1)
    tokens = _upload([[each.no_speech_token_id or 0] for each in samplers], logits, np.int64)
    return logits.log_softmax(1).gather(1, tokens).clamp_(min=LOWEST_LOGPROB)


def _prefer_timestamps(rows: Sequence[_Row], logits: Tensor) -> None:
    firsts = [None if row.is_settled else row.sampler.first_timestamp for row in rows]
    if any(firsts):
        is_text = torch.arange(logits.shape[1], device=logits.device)
        is_text = is_text < _upload([[each or 0] for each in firsts], logits, np.int64)
        for_time = logits.masked_fill(is_text, -torch.inf).logsumexp(1, keepdim=True)
        for_text = logits.masked_fill(~is_text, -torch.inf).amax(1, keepdim=True)
        logits.masked_fill_(is_text & (for_time > for_text), -torch.inf)


def _bias_and_penalise(rows: Sequence[_Row], logits: Tensor) -> None:
    free = {index: row.sampler for index, row in enumerate(rows) if not row.is_settled}
    penalising = {index: each for index, each in free.items() if each.penalises}

    def gather(parts: dict[int, tuple[np.ndarray, ArrayLike]]) -> tuple[tuple[Tensor, Tensor], Tensor]:
        tokens = [each for each, _ in parts.values()]
        places = np.stack([np.repeat(list(parts), list(map(len, tokens))), np.concatenate(tokens)])
        values = np.concatenate([np.broadcast_to(value, each.shape) for each, value in parts.values()])
        lines, columns = _upload(places, logits, np.int64)
        return (lines, columns), _upload(values, logits)

    if biased := {index: each.biases for index, each in free.items() if each.params.logit_bias}:
        places, biases = gather(dict(biased))
        logits[places] += biases
    if penalising:
        places, by = gather(
            {index: (each.repeated(), each.params.repetition_penalty) for index, each in penalising.items()}
        )
        logits[places] = torch.where((seen := logits[places]) > 0, seen / by, seen * by)
        places, costs = gather({index: each.costs() for index, each in penalising.items()})
        logits[places] -= costs


def _draw(samplers: Sequence[Sampler], shifted: Tensor) -> Tensor:
    """`shifted` has 0 for each row's likeliest token."""
    size, all_params = shifted.shape[1], [each.params for each in samplers]
    settings = [
        (
            min(params.temperature, HOTTEST),
            params.min_p,
            min(params.top_k or size, size),
            params.top_p,
            each.draw(),
        )
        for each, params in zip(samplers, all_params, strict=True)
    ]
    temperature, min_p, top_k, top_p, draws = _upload(settings, shifted, np.float64).T[..., None]
    weights = (shifted / temperature.float()).exp_()
    weights.masked_fill_(weights < min_p.float(), 0)
    if any(params.top_k or params.top_p < 1 for params in all_params):
        ranked, order = shifted.sort(descending=True)
        weights.masked_fill_(shifted < ranked.gather(1, top_k.long() - 1), 0)
        descending = weights.gather(1, order)
        least = descending.gather(1, _reach(descending, top_p))
        weights.masked_fill_((weights < least) & (top_p < 1), 0)
    return _reach(weights, draws)


def _reach(weights: Tensor, shares: Tensor) -> Tensor:
    sums = weights.cumsum(1, dtype=torch.float64)
    # A GPU adds in a tree, so the sum may step up at a token of no weight. Nor may NaN give a bad index.
    has_reached = (sums >= shares * sums[:, -1:]) & (weights > 0)
    reached, first = has_reached.byte().max(1, keepdim=True)
    return torch.where(reached > 0, first, weights.argmax(1, keepdim=True))


def _conclude(row: _Row, result: list[float]) -> Sample | Exception:
    best, token, sampler, logprobs = result[0], int(result[1]), row.sampler, None
    if row.error or not np.isfinite(best):
        return row.error or not_finite()
    if (count := sampler.params.logprobs) is not None:
        watched, chosen, *top = result[2:]
        pairs = sorted(zip((-each for each in top[:count]), map(int, top[len(top) // 2 :]), strict=False))
        watched = 0.0 if sampler.no_speech_token_id is None else watched
        logprobs = Logprobs(chosen, [each for _, each in pairs], [-each for each, _ in pairs], watched)
        logprobs = Logprobs(0.0, [], [], watched) if row.is_settled else logprobs
    sampler.observe(token)
    return token, logprobs
