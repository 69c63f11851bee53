"""Chooses a token from a row of logits, by nothing but the row, the seed and the request's tokens so far."""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from triptych.core.errors import InternalError
from triptych.core.sampling import Logprobs, SamplingParams
from triptych.decoder.execution.timestamps import Timestamps

if TYPE_CHECKING:
    from triptych.decoder.execution.grammar import Grammar

Logits = NDArray[np.float32]
Tokens = NDArray[np.int64]
Sample = tuple[int, Logprobs | None]
GREEDY_BELOW, HOTTEST = 1e-5, 1e30
"""Dividing by a temperature beyond these would only overflow."""
LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Sampler:
    def __init__(
        self, params: SamplingParams, prompt_ids: Sequence[int] = (), grammar: "Grammar | None" = None
    ) -> None:
        self.params, self._grammar = params, grammar
        self.biases = (
            np.fromiter(params.logit_bias, np.int64),
            np.fromiter(params.logit_bias.values(), np.float32),
        )
        self._rules = [(rule, np.array(rule.token_ids, np.int64)) for rule in params.rules]
        self._stop_tokens = np.array(list(params.stop_token_ids), np.int64)
        self._in_prompt = np.unique(np.array(prompt_ids if params.repetition_penalty != 1 else (), np.int64))
        self.penalises = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        self._counts: Counter[int] = Counter()
        self._index = 0
        self._timestamps = Timestamps(params.timestamps) if params.timestamps else None

    @property
    def has_rules(self) -> bool:
        return bool(self._rules or self._timestamps)

    @property
    def has_bans(self) -> bool:
        return bool(self._grammar) or self._index < self.params.min_tokens

    @property
    def no_speech_token_id(self) -> int | None:
        return None if self._index else self.params.no_speech_token_id

    @property
    def first_timestamp(self) -> int | None:
        return self._timestamps.timestamp_begin if self._timestamps else None

    def next_token(self, logits: Logits) -> Sample:
        """Overwrites `logits`."""
        count, watched = self.params.logprobs, self.no_speech_token_id
        watched_score = 0.0 if watched is None else float(_log_softmax(logits)[watched])
        if (choices := self.apply_rules(logits)) is not None:
            token = int(choices[_likeliest(logits[choices])])
            logprobs = None if count is None else Logprobs(0.0, [], [], watched_score)
        else:
            # The wish for a timestamp is spread over many tokens.
            if (first := self.first_timestamp) and np.logaddexp.reduce(logits[first:]) > logits[:first].max():
                logits[:first] = -np.inf
            scores = None if count is None else _log_softmax(logits)
            token = self._choose(logits)
            logprobs = None if scores is None else _report(scores, token, count or 0, watched_score)
        self.observe(token)
        return token, logprobs

    def observe(self, token: int) -> None:
        """Takes `token` as the output's next."""
        self._index += 1
        self._counts[token] += 1
        if self._grammar and token not in self.params.stop_token_ids:
            self._grammar.advance(token)
        if self._timestamps:
            self._timestamps.advance(token)

    def apply_rules(self, logits: Logits) -> Tokens | None:
        """Bans what the family does. If a rule settles the token, returns those to choose from."""
        for rule, tokens in self._rules:
            if rule.start <= self._index < rule.end:
                if rule.pick_best:
                    return tokens
                logits[tokens] = -np.inf
        if self._timestamps:
            self._timestamps.constrain(logits)
        return None

    def ban(self, logits: Logits) -> None:
        """Bans what the request does."""
        if self._index < self.params.min_tokens:
            logits[self._stop_tokens] = -np.inf
        if self._grammar:
            self._grammar.constrain(logits, self._stop_tokens)

    def repeated(self) -> Tokens:
        """A token may be listed twice, and is then given the same value twice."""
        return np.concatenate([self._in_prompt, np.fromiter(self._counts, np.int64)])

    def costs(self) -> tuple[Tokens, Logits]:
        times = np.fromiter(self._counts.values(), np.float32)
        return np.fromiter(
            self._counts, np.int64
        ), self.params.frequency_penalty * times + self.params.presence_penalty

    def draw(self) -> float:
        """Uniform over (0, 1]."""
        digest = hashlib.blake2b(struct.pack("<qq", self.params.seed, self._index), digest_size=6).digest()
        return (int.from_bytes(digest) + 1) / 2**48

    def _choose(self, logits: Logits) -> int:
        params = self.params
        if params.logit_bias:
            logits[self.biases[0]] += self.biases[1]
        if self.penalises:
            seen, penalty, (said, costs) = self.repeated(), params.repetition_penalty, self.costs()
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
            logits[said] -= costs
        self.ban(logits)
        best = _likeliest(logits)
        if params.temperature < GREEDY_BELOW:
            return best
        if 0 < params.top_k < len(logits):
            logits[logits < np.partition(logits, -params.top_k)[-params.top_k]] = -np.inf
        weights = np.exp((logits - logits[best]) / min(params.temperature, HOTTEST))
        if params.min_p:
            weights[weights < params.min_p] = 0
        if params.top_p < 1:
            descending = np.sort(weights)[::-1]
            weights[weights < descending[_reach(descending, params.top_p)]] = 0
        return _reach(weights, self.draw())


def sample_on_host(samplers: Sequence[Sampler], logits: Logits) -> list[Sample | Exception]:
    """Never raises: a sampler that has moved on cannot be run again."""
    samples: list[Sample | Exception] = []
    for sampler, row in zip(samplers, logits, strict=True):
        try:
            samples.append(sampler.next_token(row))
        except Exception as error:
            samples.append(error)
    return samples


def not_finite() -> InternalError:
    return InternalError("the model's logits are not finite for this request")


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
        raise not_finite()
    return best


def _reach(weights: Logits, share: float) -> int:
    """The first index at which the running sum reaches `share` of the whole."""
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted(share * sums[-1]))
