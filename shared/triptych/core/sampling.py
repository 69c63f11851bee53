"""How a request chooses its tokens, and why it stops."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from triptych.core.errors import invalid

MAX_LOGIT_BIAS = 100


class FinishReason(Enum):
    STOP = 1
    LENGTH = 2


@dataclass(frozen=True)
class TokenRule:
    """Limits the output tokens numbered from `start` up to `end`. Families state their quirks this way."""

    start: int
    end: int
    token_ids: tuple[int, ...]
    choose: bool = False
    """Take the likeliest of these tokens, at any temperature. Otherwise they are banned."""


@dataclass(frozen=True)
class SamplingParams:
    """Complete: the tokenizer has filled in every default, the seed too, so a rerun gives the same tokens."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    rules: tuple[TokenRule, ...] = ()

    def validate(self, vocab_size: int) -> None:
        if self.max_tokens < 1:
            raise invalid("max_tokens", f"must be at least 1, not {self.max_tokens}")
        if not 0 <= self.temperature < math.inf:
            raise invalid("temperature", f"must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise invalid("top_p", f"must be above 0 and at most 1, not {self.top_p}")
        if self.top_k < 0:
            raise invalid("top_k", f"must be positive, or 0 or -1 for no limit, not {self.top_k}")
        check_token_ids("logit_bias", tuple(self.logit_bias), vocab_size)
        for bias in self.logit_bias.values():
            if not abs(bias) <= MAX_LOGIT_BIAS:
                raise invalid("logit_bias", f"{bias} is outside -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}")
        for rule in self.rules:
            check_token_ids("rules", rule.token_ids, vocab_size)


def check_token_ids(param: str, token_ids: tuple[int, ...], vocab_size: int) -> None:
    for token in token_ids:
        if not 0 <= token < vocab_size:
            raise invalid(param, f"token {token} is outside the vocabulary, which ends at {vocab_size - 1}")
