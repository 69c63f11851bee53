"""Parses JSON from clients, rejecting text that is too deep or too large before any object is built."""

import itertools
import json
import re
from typing import Any

from triptych.core.errors import invalid
from triptych.core.limits import MAX_JSON_FIELD_LENGTH, MAX_JSON_VALUES

_SCAN_CHUNK_LENGTH = 1 << 18
"""Characters scanned at a time. Other threads can take the GIL between chunks."""
_PUNCTUATION = re.compile(r"[][{},]")
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1, ",": 0}


def read_json(text: str, max_depth: int) -> Any:
    """Parses JSON that has at most `max_depth` levels and `MAX_JSON_VALUES` values.

    Raises ValueError otherwise. Its message lacks a subject, as in "is not JSON", which the caller adds.
    """
    _check_depth_and_size(text, max_depth)
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"is not JSON: {error}") from None


def read_json_object(text: str, param: str, max_depth: int) -> dict[str, Any]:
    """Parses the request field `param`, which holds a JSON object as text, or raises `InvalidRequest`.

    Blank text is read as an empty object.
    """
    if len(text) > MAX_JSON_FIELD_LENGTH:
        raise invalid(param, f"it is longer than the limit of {MAX_JSON_FIELD_LENGTH} characters")
    if not text.strip():
        return {}
    try:
        value = read_json(text, max_depth)
    except ValueError as error:
        raise invalid(param, f"it {error}") from None
    if not isinstance(value, dict):
        raise invalid(param, "it must be a JSON object")
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise invalid(param, "it has a number that is not finite, or half of a surrogate pair") from None
    return value


def _check_depth_and_size(text: str, max_depth: int) -> None:
    """Raises ValueError if the brackets and commas outside strings show too many levels or values."""
    depth = 0
    num_values = 0
    in_string = False
    pending_backslash = ""
    for start in range(0, len(text), _SCAN_CHUNK_LENGTH):
        chunk = pending_backslash + text[start : start + _SCAN_CHUNK_LENGTH]
        # Once escaped backslashes and quotes are gone, every quote opens or closes a string.
        chunk = chunk.replace("\\\\", "").replace('\\"', "")
        pending_backslash = "\\" if chunk.endswith("\\") else ""

        # The parts between quotes lie alternately outside and inside strings.
        parts = chunk.split('"')
        outside_strings = parts[1::2] if in_string else parts[0::2]
        num_quotes = len(parts) - 1
        if num_quotes % 2:
            in_string = not in_string

        punctuation = _PUNCTUATION.findall("".join(outside_strings))
        depth_changes = map(_DEPTH_CHANGES.__getitem__, punctuation)
        depths = list(itertools.accumulate(depth_changes, initial=depth))
        depth = depths[-1]
        num_values += len(punctuation) - punctuation.count("]") - punctuation.count("}")
        if max(depths) > max_depth:
            raise ValueError(f"is nested more than {max_depth} levels deep (--max-json-depth)")
        if num_values > MAX_JSON_VALUES:
            raise ValueError(f"has more than {MAX_JSON_VALUES:,} values")
