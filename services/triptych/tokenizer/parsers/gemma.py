"""Gemma 4's tool call syntax, in which keys are bare and a special token quotes strings:

call:add{a:1,unit:<|"|>cm<|"|>}
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from triptych.tokenizer.parsers.argument_types import untyped_to_json
from triptych.tokenizer.parsers.arguments import ArgumentsParser, escape_json_text, literal_to_json
from triptych.tokenizer.parsers.markers import split_at_marker

QUOTE = '<|"|>'
_CLOSING_BRACKETS = {"{": "}", "[": "]"}
_PUNCTUATION = "{}[],"


class GemmaArguments(ArgumentsParser):
    """Rewrites Gemma's syntax as JSON, a piece at a time."""

    header = re.compile(r"\s*call:([^{}<>\s]+)\s*(?=\{)")

    def __init__(self, parameters: Mapping[str, Any], end_tag: str) -> None:
        super().__init__(parameters, end_tag)
        self._buffer = ""
        self._json = ""
        self._unclosed: list[str] = []
        """The closing bracket of each object and array that is open."""
        self._expects_key = False
        self._in_string = False
        self._has_pending_comma = False

    def consume(self, text: str) -> tuple[str, str]:
        self._buffer = text
        has_advanced = True
        while has_advanced and not self.is_complete:
            has_advanced = self._parse_string() if self._in_string else self._parse_structure()
        piece = self._json
        self._json = ""
        return piece, self._buffer

    def _parse_string(self) -> bool:
        text, quote, self._buffer = split_at_marker(self._buffer, [QUOTE])
        self._json += escape_json_text(text)
        if quote:
            self._json += '"'
            self._in_string = False
        return bool(quote)

    def _parse_structure(self) -> bool:
        """Consumes a bare key or value, if there is one, and the delimiter after it."""
        # A bare value may hold a colon, as a time does.
        delimiters = (*_PUNCTUATION, *(":" if self._expects_key else ""), QUOTE, self._end_tag)
        word, delimiter, after = split_at_marker(self._buffer, delimiters)
        if not delimiter:
            return False
        self._buffer = after
        if word := word.strip():
            self._begin_element(self._word_to_json(word))
        if delimiter == QUOTE:
            self._begin_element('"')
            self._in_string = True
        elif delimiter == ":":
            self._json += ": "
            self._expects_key = False
        elif delimiter == ",":
            self._has_pending_comma = True
            self._expects_key = self._unclosed[-1] == "}"
        elif delimiter in _CLOSING_BRACKETS:
            self._begin_element(delimiter)
            self._unclosed.append(_CLOSING_BRACKETS[delimiter])
            self._expects_key = delimiter == "{"
        elif delimiter == self._end_tag:
            self._buffer = delimiter + after
            while self._unclosed:
                self._close_bracket()
        else:
            self._close_bracket()
        return True

    def _word_to_json(self, word: str) -> str:
        literal = literal_to_json(word)
        if literal and literal.startswith('"'):
            return literal
        if self._expects_key:
            return json.dumps(word, ensure_ascii=False)
        return untyped_to_json(word, types=set())

    def _begin_element(self, text: str) -> None:
        """Adds the start of a key or a value. Commas wait until then, since JSON allows no trailing one."""
        self._json += f", {text}" if self._has_pending_comma else text
        self._has_pending_comma = False

    def _close_bracket(self) -> None:
        self._json += self._unclosed.pop()
        self._has_pending_comma = False
        self._expects_key = False
        self.is_complete = not self._unclosed
