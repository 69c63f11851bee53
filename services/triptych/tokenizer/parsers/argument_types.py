"""Gives a call's arguments the types that its tool's schema names. Models write 5 for "5", or "5" for 5."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from triptych.tokenizer.parsers.arguments import JsonScanner, literal_to_json

_MAX_SCHEMAS_VISITED = 256
"""Bounds the search for a parameter's types, since references may form a cycle."""
_TYPES_BY_FIRST_CHARACTER = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class TypeCoercer:
    """Passes a JSON object on as it arrives, holding back only the members' values that have a wrong type."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._parameters = parameters
        self._scanner = JsonScanner()
        self._state: Literal["key", "before_value", "value", "held_value"] = "key"
        self._key = ""
        self._types: set[str] = set()
        self._held = ""

    def push(self, text: str) -> str:
        """Adds a piece of the object, and returns the text that is final."""
        output = ""
        for character in text:
            is_top_level = self._scanner.depth == 1 and not self._scanner.in_string
            self._scanner.advance(character)
            if is_top_level and character in ",}":
                output += self.flush()
                self._state = "key"
                self._key = ""
            elif self._state == "key" and is_top_level and character == ":":
                self._types = parameter_types(self._parameters, _read_string(self._key.lstrip("{")) or "")
                self._state = "before_value"
            elif self._state == "key":
                self._key += character
            elif self._state == "before_value" and not character.isspace():
                is_allowed = not self._types or json_type(character) in self._types
                self._state = "value" if is_allowed else "held_value"
            if self._state == "held_value":
                self._held += character
            else:
                output += character
        return output

    def flush(self) -> str:
        """Returns the value that is held back, converted if it can be."""
        value = self._held.rstrip()
        self._held = ""
        if not value:
            return ""
        if json_type(value) == "string":
            literal = literal_to_json(_read_string(value) or "")
            return literal if literal and json_type(literal) in self._types else value
        if "string" in self._types and json_type(value) != "null":
            return json.dumps(value, ensure_ascii=False)
        return value


def _read_string(text: str) -> str | None:
    """Returns the text of a JSON string, or None if it is not one or holds half of a surrogate pair."""
    try:
        return str(json.loads(text).encode().decode())
    except (ValueError, AttributeError, RecursionError):
        return None


def json_type(text: str) -> str:
    """Returns the type of the JSON value that begins with `text`."""
    return _TYPES_BY_FIRST_CHARACTER.get(text[0], "number")


def untyped_to_json(text: str, types: set[str]) -> str:
    """Returns the JSON of a value written without quotes, which may have these types, or any if none."""
    as_string = json.dumps(text, ensure_ascii=False)
    literal = literal_to_json(text)
    if literal is None:
        return as_string
    if types and "string" not in types:
        return literal
    literal_type = json_type(literal)
    # A number such as 007 is more likely a code.
    has_changed_digits = literal_type == "number" and literal != text.strip()
    if literal_type == "string" or has_changed_digits or (types and literal_type not in types):
        return as_string
    return literal


def parameter_types(parameters: Mapping[str, Any], name: str) -> set[str]:
    """Returns the JSON types that a tool's schema names for a parameter, with integers as "number"."""
    properties = parameters.get("properties")
    schemas = [properties.get(name)] if isinstance(properties, dict) else []
    types: set[str] = set()
    for _ in range(_MAX_SCHEMAS_VISITED):
        if not schemas:
            break
        schema = schemas.pop()
        if not isinstance(schema, dict):
            continue
        types.update(str(each).replace("integer", "number") for each in _as_list(schema.get("type", [])))
        values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))
        types.update(_TYPE_NAMES.get(type(value), "null") for value in values)
        for keyword in ("anyOf", "oneOf", "allOf"):
            schemas += _as_list(schema.get(keyword, []))
        if "$ref" in schema:
            schemas.append(_resolve_reference(parameters, str(schema["$ref"])))
    return types


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _resolve_reference(root: Any, reference: str) -> Any:
    """Returns the part of a schema that a reference such as "#/$defs/Name" names, or None."""
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root
