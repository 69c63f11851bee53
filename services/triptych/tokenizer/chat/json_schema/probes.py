"""Asks llguidance's compiler what it can enforce. Only the subprocess may, since a schema can crash it."""

import json
from typing import Any

from llguidance import LLMatcher

from triptych.tokenizer.chat.json_schema.document import Schema, SchemaDocument

_MAX_OUTLINE_DEPTH = 8


def compile_error(schema: Schema) -> str:
    """Returns llguidance's reason to refuse a schema, or "" if it accepts it."""
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def is_supported(schema: Schema) -> bool:
    """Returns whether llguidance understands a schema, though perhaps no value fits it."""
    return not compile_error({"anyOf": [schema, {"type": "null"}]})


def branches_are_disjoint(document: SchemaDocument, schema: dict[str, Any], required: list[str]) -> bool:
    """Returns whether no object with the properties `required`, nor any other value, fits two of a `oneOf`.

    False may also mean that this could not be shown.
    """
    parent = {key: value for key, value in schema.items() if key != "oneOf"}
    # llguidance tells strings apart but not numbers, so a second try spells the numbers as strings.
    for numbers_as_strings in (False, True):
        outliner = _Outliner(document, numbers_as_strings)
        context = outliner.outline({key: value for key, value in parent.items() if key != "$ref"})
        branches = [outliner.outline(branch) for branch in schema["oneOf"]]
        if is_supported({"allOf": [context, {"required": required}, {"oneOf": branches}]}):
            return True
    return False


class _Outliner:
    """Reduces schemas to the keywords that tell a union's members apart, with their references inlined."""

    def __init__(self, document: SchemaDocument, numbers_as_strings: bool) -> None:
        self._document = document
        self._numbers_as_strings = numbers_as_strings

    def outline(self, schema: Schema, depth: int = 0, has_properties: bool = True) -> Schema:
        """Returns a small schema that allows at least what `schema` does."""
        if not isinstance(schema, dict) or depth > _MAX_OUTLINE_DEPTH:
            return schema is not False
        result = {key: schema[key] for key in ("type", "const", "enum", "required") if key in schema}
        if self._numbers_as_strings:
            result = _spell_numbers(result)
        if has_properties:
            result["properties"] = {
                name: self.outline(subschema, depth + 1, has_properties=False)
                for name, subschema in schema.get("properties", {}).items()
            }
            if schema.get("additionalProperties") is False and "patternProperties" not in schema:
                result["additionalProperties"] = False

        def outline_all(subschemas: list[Schema]) -> list[Schema]:
            return [self.outline(subschema, depth + 1, has_properties) for subschema in subschemas]

        parts = outline_all([self._document.target(schema), *schema.get("allOf", ())])
        parts += [{"anyOf": outline_all(schema[key])} for key in ("anyOf", "oneOf") if key in schema]
        return result | {"allOf": parts}


def _spell_numbers(schema: dict[str, Any]) -> dict[str, Any]:
    """Makes the numbers of `type`, `const` and `enum` strings. Values that were equal stay equal."""

    def spell(value: Any) -> Any:
        return str(float(value) + 0.0) if type(value) in (int, float) else value

    result = dict(schema)
    if "type" in schema:
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        result["type"] = ["string" if type_ in ("integer", "number") else type_ for type_ in types]
    if "const" in schema:
        result["const"] = spell(schema["const"])
    if "enum" in schema:
        result["enum"] = list(map(spell, schema["enum"]))
    return result
