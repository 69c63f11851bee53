"""The tool call syntax of Llama 4 and the small Llama 3.2 models, which is Python's:

[add(a=1, unit='cm')]
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from triptych.tokenizer.parsers.argument_types import untyped_to_json
from triptych.tokenizer.parsers.arguments import ArgumentsParser

_KEY_OR_END = re.compile(r"[\s,]*(?:([\w.-]+)\s*=|\))")
_VALUE_END = re.compile("[,)]")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


class PythonicArguments(ArgumentsParser):
    """Converts each keyword argument once it has ended. A key may be any name, even `from`."""

    def __init__(self, parameters: Mapping[str, Any], end_tag: str) -> None:
        super().__init__(parameters, end_tag)
        self._json = "{"
        self._separator = ""
        self._num_searched_chars = 0
        """How much of the current argument has been searched for its end."""

    def consume(self, text: str) -> tuple[str, str]:
        while not self.is_complete and (key := _KEY_OR_END.match(text)):
            if not key[1]:
                self._json += "}"
                self.is_complete = True
                text = text[key.end() :]
                break
            value, end = self._find_value(text, key.end())
            if not value:
                break
            self._json += f'{self._separator}"{key[1]}": {value}'
            self._separator = ", "
            text = text[end:]
        piece = self._json
        self._json = ""
        return piece, text

    def _find_value(self, text: str, start: int) -> tuple[str | None, int]:
        """Returns the JSON of the value at `start` and its end, the first delimiter at which it parses."""
        for delimiter in _VALUE_END.finditer(text, max(start, self._num_searched_chars)):
            if value := _to_json(text[start : delimiter.start()].strip()):
                self._num_searched_chars = 0
                return value, delimiter.start()
        self._num_searched_chars = len(text)
        return None, 0


def _to_json(source: str) -> str | None:
    """Returns the JSON of a Python value, or None if a string or a bracket in it is still open."""
    if not source.startswith(("'", '"', "[", "{", "(")):
        return untyped_to_json(source, types=set())
    try:
        # Python warns of an escape such as \d, and keeps it.
        with warnings.catch_warnings(action="ignore"):
            expression = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    try:
        value = ast.literal_eval(_JsonConstants().visit(expression))
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        # Python reads the escapes of a surrogate pair as two characters, which this joins.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except (ValueError, TypeError, RecursionError):
        return json.dumps(source, ensure_ascii=False)


class _JsonConstants(ast.NodeTransformer):
    """Replaces the names `true`, `false` and `null` with their values."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
