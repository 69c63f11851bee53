"""The value of `--speculative-config`, with vLLM's keys and defaults."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from triptych.core.settings.parsers import json_object

_NGRAM_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_DEFAULT_NGRAM_SIZE = 5
_MAX_TOKENS = 256
"""The bound on the length of a draft and of an n-gram."""


@dataclass(frozen=True)
class NgramConfig:
    """The options of the `ngram` method, which drafts by looking up a request's last tokens in its others."""

    num_speculative_tokens: int
    """The most tokens in a draft."""
    prompt_lookup_min: int
    """The fewest tokens that count as a match."""
    prompt_lookup_max: int
    """The most tokens that are compared to choose between matches."""


_NGRAM_KEYS = [field.name for field in fields(NgramConfig)]


def parse_speculative_config(text: str) -> dict[str, Any]:
    """Parses the flag's JSON object. Only the options of the `ngram` method are checked."""
    options = json_object(text)
    ngram_config(options)
    return options


def ngram_config(options: Mapping[str, Any]) -> NgramConfig | None:
    """Reads the flag's options, or returns None if they name another method. Raises ValueError if bad."""
    # Older commands name the method as the draft model.
    method = options.get("method") or options.get("model")
    if method not in _NGRAM_METHODS:
        return None
    given = {key: options[key] for key in _NGRAM_KEYS if options.get(key) is not None}
    for key, value in given.items():
        if type(value) is not int or not 1 <= value <= _MAX_TOKENS:
            raise ValueError(f"{key} is {json.dumps(value)}, not a whole number from 1 to {_MAX_TOKENS}")
    if "num_speculative_tokens" not in given:
        raise ValueError("the method ngram needs num_speculative_tokens, such as 5")
    # If only one of the two sizes is given, the other equals it.
    min_size = given.get("prompt_lookup_min", given.get("prompt_lookup_max", _DEFAULT_NGRAM_SIZE))
    max_size = given.get("prompt_lookup_max", min_size)
    if min_size > max_size:
        raise ValueError(f"prompt_lookup_min is {min_size}, which is above prompt_lookup_max, {max_size}")
    return NgramConfig(given["num_speculative_tokens"], min_size, max_size)


def unused_keys(options: Mapping[str, Any]) -> list[str]:
    """Returns the keys that the `ngram` method does not read, such as vLLM's options for draft models."""
    return sorted(options.keys() - {"method", "model", *_NGRAM_KEYS})
