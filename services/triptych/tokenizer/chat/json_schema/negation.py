"""Writes the complement of a schema without `not`, which llguidance lacks."""

import itertools
from typing import Any

from triptych.tokenizer.chat.json_schema.document import (
    COUNTS,
    KEYWORD_TYPES,
    MAX_EXACT_INTEGER,
    TYPES,
    Schema,
    SchemaDocument,
    constraints,
    corrected_bound,
    declared_types,
)
from triptych.tokenizer.chat.json_schema.patterns import anything_but

_MAX_SUBSCHEMAS = 200
"""The most subschemas that one complement may visit. It also ends a cycle of references."""
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}


class NotEnforceable(Exception):
    """A keyword has no equivalent that llguidance can enforce."""


class Negator:
    """Computes the exact complements of subschemas of one document, as they were before any rewriting."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._num_visited = 0

    def negate(self, schema: Schema) -> Schema:
        """Returns a schema for just the values that `schema` rejects, or raises `NotEnforceable`."""
        self._num_visited += 1
        if isinstance(schema, bool):
            return not schema
        if not isinstance(schema, dict) or self._num_visited > _MAX_SUBSCHEMAS:
            raise NotEnforceable
        violations = []
        for keyword in constraints(schema):
            violations += self._violations(schema, keyword)
        return {"anyOf": violations} if violations else False

    def _violations(self, schema: dict[str, Any], keyword: str) -> list[Schema]:
        """Returns a schema for each way in which a value can fail one keyword."""
        value = schema[keyword]
        if keyword == "type":
            types = declared_types(schema)
            if "integer" in types and "number" not in types:
                raise NotEnforceable
            return [{"type": type_} for type_ in TYPES if type_ not in types]
        if keyword in ("const", "enum"):
            return _other_values([value] if keyword == "const" else value)
        if keyword == "required":
            return [{"type": "object", "properties": {name: False}} for name in value]
        if keyword == "properties":
            return [
                {"type": "object", "required": [name], "properties": {name: self.negate(subschema)}}
                for name, subschema in value.items()
            ]
        if keyword in _OPPOSITE_BOUNDS:
            if any(isinstance(schema.get(bound), bool) for bound in _OPPOSITE_BOUNDS):
                raise NotEnforceable
            return [{"type": "number", _OPPOSITE_BOUNDS[keyword]: value}]
        if keyword in COUNTS and KEYWORD_TYPES[keyword] != "object":
            typed = {"type": KEYWORD_TYPES[keyword]}
            if keyword.startswith("max"):
                return [typed | {keyword.replace("max", "min"): value + 1}]
            return [typed | {keyword.replace("min", "max"): value - 1}] if value else []
        if keyword == "allOf":
            return [self.negate(subschema) for subschema in value]
        if keyword == "anyOf":
            return [{"allOf": [self.negate(subschema) for subschema in value]}]
        if keyword == "$ref":
            return [self.negate(self._document.target(schema))]
        raise NotEnforceable


def _other_values(values: list[Any]) -> list[Schema]:
    """Returns schemas that together allow every value except these scalars."""
    numbers = sorted({value for value in values if type(value) in (int, float)})
    if any(isinstance(value, dict | list) for value in values):
        raise NotEnforceable
    if any(abs(number) > MAX_EXACT_INTEGER for number in numbers):
        raise NotEnforceable
    patterns = [{"pattern": anything_but(value)} for value in values if isinstance(value, str)]
    others: list[Schema] = [{"type": ["array", "object"]}, {"type": "string", "allOf": patterns}]
    for constant in (None, False, True):
        if not any(value is constant for value in values):
            others.append({"const": constant})
    for low, high in itertools.pairwise([None, *numbers, None]):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        bounds = {key: bound for key, bound in bounds.items() if bound is not None}
        others.append({"type": "number"} | bounds | corrected_bound(bounds))
    return others
