"""Runs llguidance on a schema over a vocabulary of bytes, so that no model is needed."""

import json

import numpy as np
from llguidance import LLMatcher, LLTokenizer

BYTES = LLTokenizer("byte")
CLOSING_BYTES = list(b'"]},')


def matcher_of(schema):
    options = schema.get("x-guidance", {}) | {"whitespace_flexible": False}
    grammar = json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": options}}]})
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(matcher, value):
    """Returns whether the grammar allows a value, with its keys in the order given."""
    matcher = matcher.deep_copy()
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()
    return matcher.try_consume_tokens(list(text)) == len(text) and matcher.is_accepting()


def sample(matcher, rng):
    """Returns a random text of printable ASCII that the grammar allows, or None if it grew too long."""
    matcher = matcher.deep_copy()
    text = bytearray()
    for _ in range(200):
        weights = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:127].astype(float)
        weights[:32] = 0
        weights[ord("\\")] = 0
        weights[CLOSING_BYTES] *= 15
        if matcher.is_accepting() and (not weights.any() or rng.random() < 0.4):
            return text.decode()
        if not weights.any():
            return None
        text.append(rng.choice(127, p=weights / weights.sum()))
        matcher.consume_token(text[-1])
    return None
