"""Equivalents that llguidance can enforce for keywords about an array's items and an object's keys.

Each function raises `NotEnforceable` if it finds none.
"""

import itertools
from typing import Any

from triptych.tokenizer.chat.json_schema.document import (
    REFERENCES,
    Schema,
    SchemaDocument,
    constraints,
    declared_types,
)
from triptych.tokenizer.chat.json_schema.formats import KEY_PATTERNS
from triptych.tokenizer.chat.json_schema.negation import NotEnforceable

IN_PLACE_APPLICATORS = (*REFERENCES, "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas")
"""The keywords whose subschemas apply to the same value as their parent, and may evaluate its members."""
_MAX_PERMUTATIONS = 400
"""The most arrays that are listed for a set. It covers any set of five choices."""
_MAX_REFERENCE_DEPTH = 16


def unique_items(document: SchemaDocument, schema: dict[str, Any]) -> Schema:
    """Returns `uniqueItems` as a list of all the arrays that it allows, for items that have few choices."""
    max_items = schema.get("maxItems")
    if not schema["uniqueItems"] or max_items in (0, 1):
        return True
    items = _follow_references(document, schema.get("items"))
    if "prefixItems" in schema or not isinstance(items, dict):
        raise NotEnforceable
    choices = [False, True] if items.get("type") == "boolean" else items.get("enum")
    if choices is None:
        raise NotEnforceable
    # JSON's 1 equals 1.0, as in Python, but does not equal true.
    choices = list({(isinstance(choice, bool), choice): choice for choice in choices}.values())
    max_length = len(choices) if max_items is None else min(int(max_items), len(choices))
    arrays = itertools.chain.from_iterable(
        itertools.permutations(choices, length) for length in range(max_length + 1)
    )
    listed = list(itertools.islice(arrays, _MAX_PERMUTATIONS + 1))
    if len(listed) > _MAX_PERMUTATIONS:
        raise NotEnforceable
    other_types = [{"type": type_} for type_ in declared_types(schema) if type_ != "array"]
    return {"anyOf": [{"enum": list(map(list, listed))}, *other_types]}


def property_names(document: SchemaDocument, names: Schema) -> tuple[Schema, bool]:
    """Returns `propertyNames` as the properties that an object may have, and whether that is exact."""
    names = _follow_references(document, names)
    if isinstance(names, bool):
        return {"additionalProperties": names}, True
    if "string" not in declared_types(names):
        raise NotEnforceable
    rules = constraints(names | {"type": "string"})
    del rules["type"]
    if not rules:
        return True, True
    if "enum" in rules or "const" in rules:
        choices = rules.pop("enum") if "enum" in rules else [rules.pop("const")]
        properties = {choice: True for choice in choices if isinstance(choice, str)}
        return {"properties": properties, "additionalProperties": False}, not rules
    # llguidance cannot intersect two patterns of keys, so only one rule is enforced.
    if "pattern" in rules:
        pattern = rules.pop("pattern")
    elif rules.get("format") in KEY_PATTERNS:
        pattern = KEY_PATTERNS[rules.pop("format")]
    else:
        pattern = rf"^[\s\S]{{{rules.pop('minLength', 0)},{rules.pop('maxLength', '')}}}$"
    return {"patternProperties": {pattern: True}, "additionalProperties": False}, not rules


def evaluated_properties(document: SchemaDocument, schema: Schema, depth: int = 0) -> list[str]:
    """Returns the properties that `unevaluatedProperties` passes over, if they are the same for any value."""
    if isinstance(schema, bool):
        return []
    is_open = "additionalProperties" in schema or "patternProperties" in schema
    is_open |= depth > 0 and "unevaluatedProperties" in schema
    is_conditional = any(key in schema for key in IN_PLACE_APPLICATORS if key not in ("$ref", "allOf"))
    if is_open or is_conditional or depth > _MAX_REFERENCE_DEPTH:
        raise NotEnforceable
    subschemas = list(schema.get("allOf", ()))
    if "$ref" in schema:
        subschemas.append(document.target(schema))
    names = list(schema.get("properties", ()))
    for subschema in subschemas:
        names += evaluated_properties(document, subschema, depth + 1)
    return names


def _follow_references(document: SchemaDocument, schema: Schema) -> Schema:
    """Returns what a schema that is only a `$ref` stands for."""
    for _ in range(_MAX_REFERENCE_DEPTH):
        if not isinstance(schema, dict) or list(constraints(schema)) != ["$ref"]:
            return schema
        schema = document.target(schema)
    raise NotEnforceable
