"""A request's sampling parameters, as the tokenizer sends them to the decoder."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from triptych.core.errors import invalid
from triptych.core.limits import MAX_LOGPROBS, MAX_SAMPLING_ENTRIES

MAX_LOGIT_BIAS = 100
MAX_PENALTY = 2


class FinishReason(Enum):
    """Why the decoder ended a request."""

    STOP = 1
    """It sampled a stop token."""
    LENGTH = 2
    """It reached `max_tokens`, or filled the context or the KV cache."""


@dataclass(frozen=True)
class TokenRule:
    """Bans tokens, or forces a choice among them, at the output indices from `start` up to `end`.

    Rules are how a family states its decoding constraints as data, such as Whisper's language detection.
    """

    start: int
    end: int
    token_ids: tuple[int, ...]
    pick_best: bool = False
    """If set, the likeliest of `token_ids` is taken at any temperature. Otherwise they are banned."""


@dataclass(frozen=True)
class TimestampRule:
    """Makes the output, from the index `start` on, text between timestamp tokens, as Whisper writes it."""

    start: int
    eos_token_id: int
    """The token that ends the output. All text tokens have lower ids."""
    timestamp_begin: int
    """The token id of time 0. All higher ids are timestamps too."""
    max_initial_timestamp_index: int
    """The latest timestamp that the output may open with, counted from `timestamp_begin`."""


@dataclass(frozen=True)
class ThinkingBudget:
    """Forces the end of the output's reasoning once it has `max_tokens`, with the one that starts it."""

    max_tokens: int
    end_token_id: int
    start_token_id: int | None = None
    """None if the prompt has started the reasoning."""
    tool_call_token_id: int | None = None
    """The token that starts a tool call, which ends the reasoning too."""


@dataclass(frozen=True)
class Logprobs:
    """The log-probabilities at one position: after the model's rules, before the request's own."""

    chosen: float
    """The log-probability of the sampled token, or of the prompt's."""
    top_token_ids: list[int]
    """The likeliest tokens, best first."""
    top: list[float]
    """The log-probabilities of `top_token_ids`."""
    no_speech: float = 0.0
    """At the first position, the raw log-probability of `SamplingParams.no_speech_token_id`."""
    rank: int = 0
    """For a prompt's token, its place in the order of probability, from 1."""


@dataclass(frozen=True)
class SamplingParams:
    """Sampling parameters with every default filled in, the seed too, so a rerun gives the same tokens."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    rules: tuple[TokenRule, ...] = ()
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside the sampled one. None reports nothing."""
    grammar: str = ""
    """An llguidance grammar that the output must match, or empty."""
    timestamps: TimestampRule | None = None
    no_speech_token_id: int | None = None
    """The token whose log-probability at the first position tells Whisper's caller that nobody speaks."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Sequences of tokens that the output must not hold."""
    thinking_budget: ThinkingBudget | None = None
    prompt_logprobs: int | None = None
    """As `logprobs`, for the prompt's tokens. With it, `max_tokens` may be 0."""
    priority: int = 0
    """Requests with lower values are served first."""

    def validate(self, vocab_size: int) -> None:
        """Raises InvalidRequest, naming the parameter, if any is out of range."""
        only_scores = self.max_tokens == 0 and self.prompt_logprobs is not None
        if self.max_tokens < 1 and not only_scores:
            raise invalid("max_tokens", f"must be at least 1, not {self.max_tokens}")
        if not 0 <= self.temperature < math.inf:
            raise invalid("temperature", f"must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise invalid("top_p", f"must be above 0 and at most 1, not {self.top_p}")
        if self.top_k < 0:
            raise invalid("top_k", f"must be positive, or 0 or -1 for no limit, not {self.top_k}")
        if not 0 <= self.min_p <= 1:
            raise invalid("min_p", f"must be from 0 to 1, not {self.min_p}")
        for name in ("presence_penalty", "frequency_penalty"):
            penalty = getattr(self, name)
            if not abs(penalty) <= MAX_PENALTY:
                raise invalid(name, f"must be from -{MAX_PENALTY} to {MAX_PENALTY}, not {penalty}")
        if not 1e-6 <= self.repetition_penalty <= 1e6:
            raise invalid(
                "repetition_penalty", f"must be from a millionth to a million, not {self.repetition_penalty}"
            )
        if not 0 <= self.min_tokens <= self.max_tokens:
            raise invalid(
                "min_tokens", f"must be from 0 to the token limit of {self.max_tokens}, not {self.min_tokens}"
            )
        for name in ("logprobs", "prompt_logprobs"):
            num_top = getattr(self, name) or 0
            if not 0 <= num_top <= MAX_LOGPROBS:
                raise invalid(name, f"must be from 0 to {MAX_LOGPROBS}, not {num_top}")
        check_token_ids("stop_token_ids", self.stop_token_ids, vocab_size)
        if self.min_tokens and len(self.stop_token_ids) == vocab_size:
            raise invalid("min_tokens", "every token is a stop token")
        check_token_ids("logit_bias", self.logit_bias, vocab_size)
        for bias in self.logit_bias.values():
            if not abs(bias) <= MAX_LOGIT_BIAS:
                raise invalid("logit_bias", f"{bias} is outside -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}")
        for rule in self.rules:
            check_token_ids("rules", rule.token_ids, vocab_size)
        for word in self.bad_words:
            if not word:
                raise invalid("bad_words", "one of them has no tokens")
            check_token_ids("bad_words", word, vocab_size)
        if self.thinking_budget:
            check_token_ids("thinking_token_budget", [self.thinking_budget.end_token_id], vocab_size)


def check_sampling_entries(params: Any, num_choices: int) -> None:
    """Raises InvalidRequest if the choices' copies of a public `SamplingParams`' lists are too large."""
    num_entries = {
        "logit_bias": len(params.logit_bias),
        "stop_token_ids": len(params.stop_token_ids),
        # A word's characters stand for its tokens, which are not known yet.
        "bad_words": sum(map(len, params.bad_words)),
    }
    if sum(num_entries.values()) * num_choices > MAX_SAMPLING_ENTRIES:
        problem = (
            f"its entries, times the {num_choices} choices, are over the limit of {MAX_SAMPLING_ENTRIES:,}"
        )
        raise invalid(max(num_entries, key=num_entries.__getitem__), problem)


def check_token_ids(param: str, token_ids: Iterable[int], vocab_size: int) -> None:
    """Raises InvalidRequest, naming `param`, if a token is outside the vocabulary."""
    for token in token_ids:
        if not 0 <= token < vocab_size:
            raise invalid(param, f"token {token} is outside the vocabulary, which ends at {vocab_size - 1}")
