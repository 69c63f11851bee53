"""Parses JSON from clients, rejecting text that is too deep or too large before any object is built."""

import itertools
import json
import re
import string
from collections.abc import Iterator
from typing import Any

from triptych.core.errors import invalid
from triptych.core.limits import MAX_JSON_DIGITS, MAX_JSON_FIELD_LENGTH, MAX_JSON_VALUES, MAX_TEXT_BYTES
from triptych.core.sizes import format_size

_SCAN_CHUNK_LENGTH = 1 << 18
"""Characters scanned at a time. Other threads can take the GIL between chunks."""
_PUNCTUATION = re.compile(r"[][{},]")
_WIDE_ESCAPE = re.compile(r"\\u(?!00)\w\w")
"""The escape of a character beyond Latin-1. Some clients write each + of base64 as an escape."""
_DEPTH_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1, ",": 0}


def read_json(text: str, max_depth: int) -> Any:
    """Parses JSON that has at most `max_depth` levels and `MAX_JSON_VALUES` values.

    Raises ValueError otherwise. Its message lacks a subject, as in "is not JSON", which the caller adds.
    """
    check_json_limits(text, max_depth)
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


def check_json_limits(text: str | bytes, max_depth: int) -> None:
    """Raises ValueError if JSON has too many levels, values or digits, or too much text beyond Latin-1.

    Bytes must be UTF-8. Text that is not JSON may pass, and is left for the parser to refuse.
    """
    depth = 0
    num_values = 0
    num_digits = 0
    wide_text = _WideTextCounter() if len(text) > MAX_TEXT_BYTES else None
    for parts in _split_at_quotes(text):
        outside_strings = "".join(parts[0::2])
        punctuation = _PUNCTUATION.findall(outside_strings)
        depth_changes = map(_DEPTH_CHANGES.__getitem__, punctuation)
        depths = list(itertools.accumulate(depth_changes, initial=depth))
        depth = depths[-1]
        num_values += len(punctuation) - punctuation.count("]") - punctuation.count("}")
        num_digits += sum(map(outside_strings.count, string.digits))
        if max(depths) > max_depth:
            raise ValueError(f"is nested more than {max_depth} levels deep (--max-json-depth)")
        if num_values > MAX_JSON_VALUES:
            raise ValueError(f"has more than {MAX_JSON_VALUES:,} values")
        if num_digits > MAX_JSON_DIGITS:
            raise ValueError(f"has more than {MAX_JSON_DIGITS:,} digits in its numbers")
        if depth < 0 or len(parts) > 4 * len(punctuation) + 8:
            raise ValueError("is not JSON: its brackets or its quotes are out of place")
        if wide_text and wide_text.add(parts) > MAX_TEXT_BYTES:
            raise ValueError(f"has more than the limit of {format_size(MAX_TEXT_BYTES)} of text")


def _split_at_quotes(text: str | bytes) -> Iterator[list[str]]:
    """Yields each chunk's parts, which lie alternately outside and inside strings, and begin outside."""
    in_string = False
    pending_backslash = ""
    for start in range(0, len(text), _SCAN_CHUNK_LENGTH):
        piece = text[start : start + _SCAN_CHUNK_LENGTH]
        # No byte of a longer UTF-8 character is ASCII, so Latin-1 leaves the punctuation as it is.
        chunk = pending_backslash + (piece if isinstance(piece, str) else piece.decode("latin-1"))
        if "\\" in chunk:
            # Once escaped backslashes and quotes are gone, every quote opens or closes a string.
            chunk = chunk.replace("\\\\", "_").replace('\\"', "_")
        pending_backslash = "\\" if chunk.endswith("\\") else ""
        parts = ([""] if in_string else []) + chunk.split('"')
        in_string = len(parts) % 2 == 0
        yield parts


class _WideTextCounter:
    """Counts the characters of the strings that are not ASCII, for each of which Python may keep four bytes.

    Media is ASCII, so these are all text. The count is at most their size in UTF-8.
    """

    def __init__(self) -> None:
        self._total = 0
        self._uncounted = 0
        """The characters of the current string, for as long as all of them are ASCII."""
        self._is_wide = False

    def add(self, parts: list[str]) -> int:
        """Counts the next chunk of `_split_at_quotes`, and returns the total so far."""
        for index in range(1, len(parts), 2):
            part = parts[index]
            self._uncounted += len(part)
            self._is_wide |= not part.isascii()
            if "\\" in part:
                num_unicode_escapes = part.count("\\u")
                self._uncounted -= part.count("\\") + 4 * num_unicode_escapes
                self._is_wide |= bool(num_unicode_escapes and _WIDE_ESCAPE.search(part))
            if self._is_wide:
                self._total += self._uncounted
            is_closed = index + 1 < len(parts)
            if self._is_wide or is_closed:
                self._uncounted = 0
            if is_closed:
                self._is_wide = False
        return self._total


def min_json_length(value: Any) -> int:
    """Returns a lower bound on the characters of a parsed value's JSON text, without making that text."""
    if isinstance(value, str):
        return len(value) + 2
    if isinstance(value, list):
        return 1 + sum(min_json_length(element) + 1 for element in value)
    if isinstance(value, dict):
        return 1 + sum(len(key) + min_json_length(member) + 4 for key, member in value.items())
    return len(repr(value))
