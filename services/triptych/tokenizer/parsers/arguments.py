"""`ArgumentsParser`, which turns one tool call's arguments into JSON, and its form for JSON itself."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar


class ArgumentsParser:
    """Turns the arguments of one call into the text of a JSON object, as they arrive.

    `parameters` is the tool's JSON Schema, and `end_tag` the marker that ends a call.
    """

    header: ClassVar[re.Pattern[str]]
    """Matches a call between tags up to its arguments, and captures the tool's name."""

    def __init__(self, parameters: Mapping[str, Any], end_tag: str) -> None:
        self.is_complete = False
        """Whether the arguments have ended."""
        self._parameters = parameters
        self._end_tag = end_tag

    def consume(self, text: str) -> tuple[str, str]:
        """Returns the next piece of JSON, and the ending of `text` that must be given again or is not its."""
        raise NotImplementedError


class JsonScanner:
    """Tracks the nesting of a JSON text, one character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._after_backslash = False

    def advance(self, character: str) -> None:
        if self._after_backslash:
            self._after_backslash = False
        elif self.in_string:
            self.in_string = character != '"'
            self._after_backslash = character == "\\"
        elif character == '"':
            self.in_string = True
        elif character in "{[":
            self.depth += 1
        elif character in "}]":
            self.depth -= 1


class JsonArguments(ArgumentsParser):
    """Hermes' syntax, whose arguments are passed on as written: {"name": "add", "arguments": {"a": 1}}"""

    header = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')

    def __init__(self, parameters: Mapping[str, Any], end_tag: str) -> None:
        super().__init__(parameters, end_tag)
        self._scanner = JsonScanner()

    def consume(self, text: str) -> tuple[str, str]:
        end = self._find_end(text)
        if end is None:
            return text, ""
        self.is_complete = True
        return text[:end], text[end:]

    def _find_end(self, text: str) -> int | None:
        """Returns where the arguments end in `text`, or None if they go on."""
        for index, character in enumerate(text):
            if character == "<" and not self._scanner.in_string:
                # The end tag has come before the last brace.
                return index
            self._scanner.advance(character)
            if not self._scanner.depth:
                return index + 1
        return None


def escape_json_text(text: str) -> str:
    """Returns a part of a string as JSON spells it between the quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def literal_to_json(text: str) -> str | None:
    """Returns the JSON of a value that is written without a type, or None if it can only be a string.

    Chat templates print booleans and null as Python does, so models do too.
    """
    text = text.strip()
    text = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    text = re.sub(r"^(-?)0+(?=\d[\d.]*$)", r"\1", text)
    try:
        json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return None
    return text


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")
