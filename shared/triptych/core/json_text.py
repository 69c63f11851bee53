"""Reads a caller's JSON, refusing what is too deep or has too many values before any of it is built."""

import itertools
import json
import re
from typing import Any

from triptych.core.errors import invalid
from triptych.core.limits import MAX_JSON_FIELD_LENGTH, MAX_JSON_VALUES

_PIECE = 1 << 18
_STRUCTURE = re.compile(r"[][{},]")
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1, ",": 0}


def read_json(text: str, max_depth: int) -> Any:
    """Raises ValueError with the rest of a sentence about the text."""
    _check_shape(text, max_depth)
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"is not JSON: {error}") from None


def read_json_object(text: str, param: str, max_depth: int) -> dict[str, Any]:
    """A field of a request that holds a JSON object as text. An empty one is an empty object."""
    if len(text) > MAX_JSON_FIELD_LENGTH:
        raise invalid(param, f"it is longer than the limit of {MAX_JSON_FIELD_LENGTH} characters")
    try:
        value = read_json(text, max_depth) if text.strip() else {}
    except ValueError as error:
        raise invalid(param, f"it {error}") from None
    if not isinstance(value, dict):
        raise invalid(param, "it must be a JSON object")
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise invalid(param, "it has a number that is not finite, or half of a surrogate pair") from None
    return value


def _check_shape(text: str, max_depth: int) -> None:
    """A piece at a time, so that other threads run meanwhile."""
    depth = values = 0
    in_string, carried = False, ""
    for start in range(0, len(text), _PIECE):
        piece = (carried + text[start : start + _PIECE]).replace("\\\\", "").replace('\\"', "")
        carried = "\\" if piece.endswith("\\") else ""
        runs = piece.split('"')
        marks = _STRUCTURE.findall("".join(runs[in_string::2]))
        in_string ^= len(runs) % 2 == 0
        depths = list(itertools.accumulate(map(_STEPS.__getitem__, marks), initial=depth))
        depth, values = depths[-1], values + len(marks) - marks.count("]") - marks.count("}")
        if max(depths) > max_depth:
            raise ValueError(f"is nested more than {max_depth} levels deep (--max-json-depth)")
        if values > MAX_JSON_VALUES:
            raise ValueError(f"has more than {MAX_JSON_VALUES:,} values")
