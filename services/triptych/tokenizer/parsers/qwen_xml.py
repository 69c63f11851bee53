"""The tool call syntax of Qwen3-Coder and Qwen3.5, whose values take their types from the tool's schema:

<function=add>
<parameter=a>
1
</parameter>
</function>
"""

import re
from collections.abc import Mapping
from typing import Any

from triptych.tokenizer.parsers.argument_types import parameter_types, untyped_to_json
from triptych.tokenizer.parsers.arguments import ArgumentsParser, escape_json_text
from triptych.tokenizer.parsers.markers import split_at_marker

_PARAMETER_START = "<parameter="
_PARAMETER_END = "</parameter>"
_FUNCTION_END = "</function>"
_NAME_AND_NEWLINE = re.compile(r"([^>]*)>(?:\n|(?=[^\n]))")


class QwenXmlArguments(ArgumentsParser):
    """Streams the values that are surely strings, and converts each of the others once it has ended."""

    header = re.compile(r"\s*<function=([^<>\n]+)>")

    def __init__(self, parameters: Mapping[str, Any], end_tag: str) -> None:
        super().__init__(parameters, end_tag)
        # A closing tag within a value is text, unless what may come after a value follows it.
        self._followers = {
            _PARAMETER_END: (_PARAMETER_START, _FUNCTION_END, end_tag),
            _FUNCTION_END: (end_tag,),
        }
        self._buffer = ""
        self._json = "{"
        self._num_values = 0
        self._value_types: set[str] | None = None
        """The types that the current value may have, or None between values."""
        self._value = ""

    def consume(self, text: str) -> tuple[str, str]:
        self._buffer = text
        has_advanced = True
        while has_advanced and not self.is_complete:
            has_advanced = self._parse_name() if self._value_types is None else self._parse_value()
        piece = self._json
        self._json = ""
        return piece, self._buffer

    def _parse_name(self) -> bool:
        """Consumes the next parameter's opening tag, or ends the arguments."""
        _, tag, after = split_at_marker(self._buffer, (_PARAMETER_START, _FUNCTION_END, self._end_tag))
        self._buffer = tag + after
        if tag in (_FUNCTION_END, self._end_tag):
            self._json += "}"
            self.is_complete = True
            return True
        name = _NAME_AND_NEWLINE.match(after) if tag else None
        if not name:
            return False
        self._buffer = after[name.end() :]
        self._value_types = parameter_types(self._parameters, name[1].strip())
        self._json += ", " if self._num_values else ""
        self._json += f'"{escape_json_text(name[1].strip())}": '
        self._json += '"' if self._is_string else ""
        self._num_values += 1
        return True

    def _parse_value(self) -> bool:
        """Consumes a value up to its closing tag. One newline before that tag is no part of it."""
        before, tag, after = split_at_marker(self._buffer, self._followers)
        text = before.removesuffix("\n")
        following = after.lstrip()
        followers = self._followers.get(tag, ())
        if following.startswith(followers):
            self._add_to_value(text)
            self._end_value()
            self._buffer = tag + after
            return True
        if not tag or any(follower.startswith(following) for follower in followers):
            self._add_to_value(text)
            self._buffer = self._buffer[len(text) :]
            return False
        self._add_to_value(before + tag)
        self._buffer = after
        return True

    @property
    def _is_string(self) -> bool:
        return self._value_types == {"string"}

    def _add_to_value(self, text: str) -> None:
        if self._is_string:
            self._json += escape_json_text(text)
        else:
            self._value += text

    def _end_value(self) -> None:
        self._json += '"' if self._is_string else untyped_to_json(self._value, self._value_types or set())
        self._value_types = None
        self._value = ""
