"""Chooses a token from a row of logits, by nothing but the row, the seed and the request's tokens so far."""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.core.errors import InternalError
from triptych.core.sampling import Logprobs, SamplingParams
from triptych.decoder.execution.grammar import Grammar
from triptych.decoder.execution.timestamps import Timestamps

Logits = NDArray[np.float32]
GREEDY_BELOW = 1e-5
"""Dividing by a smaller temperature would only overflow."""
LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Sampler:
    def __init__(
        self, params: SamplingParams, prompt_ids: Sequence[int] = (), grammar: Grammar | None = None
    ) -> None:
        self._params, self._grammar = params, grammar
        self._biased = np.array(list(params.logit_bias), np.int64)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)
        self._rules = [(rule, np.array(rule.token_ids, np.int64)) for rule in params.rules]
        self._stop_tokens = np.array(list(params.stop_token_ids), np.int64)
        self._in_prompt = np.unique(np.array(prompt_ids if params.repetition_penalty != 1 else (), np.int64))
        self._penalises = (
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        )
        self._counts: Counter[int] = Counter()
        self._index = 0
        self._timestamps = Timestamps(params.timestamps) if params.timestamps else None

    def next_token(self, logits: Logits) -> tuple[int, Logprobs | None]:
        """Overwrites `logits`."""
        count, watched = self._params.logprobs, self._params.watched_token
        watched_score = 0.0 if self._index or watched is None else float(_log_softmax(logits)[watched])
        if (token := self._apply_rules(logits)) is not None:
            logprobs = None if count is None else Logprobs(0.0, [], [], watched_score)
        else:
            scores = None if count is None else _log_softmax(logits)
            token = self._choose(logits)
            logprobs = None if scores is None else _report(scores, token, count or 0, watched_score)
        self.observe(token)
        return token, logprobs

    def observe(self, token: int) -> None:
        """Takes `token` as the output's next."""
        self._index += 1
        self._counts[token] += 1
        if self._grammar and token not in self._params.stop_token_ids:
            self._grammar.advance(token)
        if self._timestamps:
            self._timestamps.advance(token)

    def _apply_rules(self, logits: Logits) -> int | None:
        """Returns the token, if a rule settles it."""
        for rule, tokens in self._rules:
            if rule.start <= self._index < rule.end:
                if rule.choose:
                    return int(tokens[_likeliest(logits[tokens])])
                logits[tokens] = -np.inf
        if self._timestamps:
            self._timestamps.constrain(logits)
        return None

    def _choose(self, logits: Logits) -> int:
        params = self._params
        if params.logit_bias:
            logits[self._biased] += self._biases
        if self._penalises:
            self._penalise(logits)
        if self._index < params.min_tokens:
            logits[self._stop_tokens] = -np.inf
        if self._grammar:
            self._grammar.constrain(logits, self._stop_tokens)
        best = _likeliest(logits)
        if params.temperature < GREEDY_BELOW:
            return best
        if 0 < params.top_k < len(logits):
            logits[logits < np.partition(logits, -params.top_k)[-params.top_k]] = -np.inf
        weights = np.exp((logits - logits[best]) / min(params.temperature, 1e30))
        if params.min_p:
            weights[weights < params.min_p] = 0
        if params.top_p < 1:
            descending = np.sort(weights)[::-1]
            weights[weights < descending[_reach(descending, params.top_p)]] = 0
        return _reach(weights, _draw(params.seed, self._index))

    def _penalise(self, logits: Logits) -> None:
        params, said = self._params, np.fromiter(self._counts, np.int64)
        if (penalty := params.repetition_penalty) != 1:
            # A token that is listed twice is given the same value twice.
            seen = np.concatenate([self._in_prompt, said])
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        times = np.fromiter(self._counts.values(), np.float32)
        logits[said] -= params.frequency_penalty * times + params.presence_penalty


def _log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits[_likeliest(logits)]
    shifted -= np.log(np.exp(shifted).sum())
    return shifted.clip(min=LOWEST_LOGPROB)


def _report(scores: Logits, token: int, count: int, watched: float) -> Logprobs:
    top = np.argpartition(scores, -count)[-count:] if count else np.empty(0, np.int64)
    top = top[np.lexsort((top, -scores[top]))]
    return Logprobs(float(scores[token]), top.tolist(), scores[top].tolist(), watched)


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
