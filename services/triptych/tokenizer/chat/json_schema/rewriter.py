"""Rewrites a JSON Schema with only the keywords that llguidance enforces, and records what that leaves out.

The result allows every value that the schema does. That holds because it has no `not`, `if` or `oneOf`,
under which leaving a keyword out would forbid values: those become `anyOf`s of exact complements.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from triptych.tokenizer.chat.json_schema import equivalents
from triptych.tokenizer.chat.json_schema.document import (
    BOUNDS,
    COUNTS,
    KEYWORD_TYPES,
    MAX_EXACT_INTEGER,
    REFERENCES,
    Schema,
    SchemaDocument,
    child_pointer,
    constraints,
    corrected_bound,
)
from triptych.tokenizer.chat.json_schema.formats import format_schema
from triptych.tokenizer.chat.json_schema.negation import Negator, NotEnforceable
from triptych.tokenizer.chat.json_schema.patterns import rewrite_pattern
from triptych.tokenizer.chat.json_schema.probes import branches_are_disjoint, is_supported

REFERENCE_SIBLINGS = "siblings of $ref"
"""Among the skipped keywords, all that llguidance would have to intersect with a reference's target."""

_MAX_CONDITIONS = 5
"""The most conditions that are enforced on one value. Each multiplies the parser's alternatives."""
_MAX_OVERLAPPING_BRANCHES = 4
_MAX_INTEGER_BOUND = 2**63 - 1024
"""The largest bound on an integer that llguidance takes: the last float64 within int64."""
_IN_PLACE_STEPS = re.compile(r"(?:/(?:(?:allOf|anyOf|oneOf)/\d+|then|else))*$")
_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""What reading a keyword's value raises if it has the wrong shape."""

Keywords = dict[str, Any]


class SchemaRewriter:
    """One attempt to rewrite a document.

    `skipped` are keywords to leave out, for when llguidance cannot combine them with the others.
    `is_compilable` says that llguidance takes the document as it is, so no keyword needs a probe.

    A keyword's method takes a schema, its JSON Pointer and the keyword. It returns the keywords that replace
    that one, or raises `NotEnforceable`.
    """

    def __init__(self, document: SchemaDocument, skipped: Collection[str], is_compilable: bool) -> None:
        self.unenforced: list[str] = []
        """The JSON Pointer of each keyword that the result does not enforce in full. It may have repeats."""
        self._document = document
        self._skipped = skipped
        self._is_compilable = is_compilable
        self._definition_names: dict[str, str] = {}
        self._pending_definitions: list[str] = []
        self._num_conditions: Counter[str] = Counter()
        self._rules: dict[str, Callable[[Keywords, str, str], Keywords]] = {
            **dict.fromkeys(REFERENCES, self._reference),
            **dict.fromkeys(("const", "enum"), self._values),
            **dict.fromkeys(("allOf", "anyOf"), self._subschema_list),
            **dict.fromkeys(("items", "prefixItems"), self._items),
            **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), self._dependencies),
            **dict.fromkeys((*BOUNDS, *COUNTS, "multipleOf"), self._number),
            "oneOf": self._one_of,
            "not": self._not,
            "if": self._if,
            "pattern": self._pattern,
            "format": self._format,
            "contentEncoding": self._content_encoding,
            "uniqueItems": self._unique_items,
            "contains": self._contains,
            "unevaluatedItems": self._unevaluated_items,
            "properties": self._properties,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "propertyNames": self._property_names,
            "unevaluatedProperties": self._unevaluated_properties,
        }

    def rewrite_document(self) -> Keywords:
        """Returns the rewritten root, with a definition for each subschema that it refers to."""
        root = self._rewrite(self._document.root, pointer="")
        definitions = {}
        while self._pending_definitions:
            pointer = self._pending_definitions.pop()
            target = self._document.values[pointer]
            definitions[self._definition_names[pointer]] = self._rewrite(target, pointer)
        return {**root, "$defs": definitions}

    def _rewrite(self, schema: Schema, pointer: str) -> Schema:
        if not isinstance(schema, dict):
            return schema
        result: Keywords = {}
        # llguidance orders properties as it meets them, so what is added comes after the schema's own.
        additions: list[Schema] = []
        for keyword in self._keywords_to_keep(schema, pointer):
            if keyword in ("type", "required"):
                result[keyword] = schema[keyword]
                continue
            try:
                if keyword not in self._rules:
                    raise NotEnforceable
                replacement = self._rules[keyword](schema, pointer, keyword)
            except (NotEnforceable, *_MALFORMED):
                self._leave_out(pointer, keyword)
                continue
            for name, value in replacement.items():
                if name == "allOf" and keyword != "allOf":
                    additions += value
                elif name in result:
                    additions.append({name: value})
                else:
                    result[name] = value
        if bound := corrected_bound(result):
            additions.append(bound)
        return {"allOf": [result, *additions]} if additions else result

    def _keywords_to_keep(self, schema: Keywords, pointer: str) -> list[str]:
        keywords = list(constraints(schema))
        target = self._document.target(schema)
        if isinstance(target, dict) and "type" in schema and target.get("type") == schema["type"]:
            # llguidance cannot intersect a recursive reference with anything, even with its own type.
            keywords.remove("type")
        skipped = [keyword for keyword in keywords if keyword in self._skipped]
        if REFERENCE_SIBLINGS in self._skipped and pointer and (referring := _referring_keyword(schema)):
            skipped = [keyword for keyword in keywords if keyword != referring]
        for keyword in skipped:
            self._leave_out(pointer, keyword)
        return [keyword for keyword in keywords if keyword not in skipped]

    def _leave_out(self, pointer: str, keyword: str) -> None:
        self.unenforced.append(child_pointer(pointer, keyword))

    def _rewrite_member(self, parent: Any, pointer: str, key: str | int) -> Schema:
        return self._rewrite(parent[key], child_pointer(pointer, key))

    def _rewrite_list(self, schema: Keywords, pointer: str, keyword: str) -> list[Schema]:
        subschemas = schema[keyword]
        pointer = child_pointer(pointer, keyword)
        return [self._rewrite_member(subschemas, pointer, index) for index in range(len(subschemas))]

    def _is_supported(self, schema: Schema) -> bool:
        return self._is_compilable or is_supported(schema)

    def _negate(self, schema: Schema) -> Schema:
        complement = Negator(self._document).negate(schema)
        if not is_supported(complement):
            raise NotEnforceable
        return complement

    def _count_condition(self, pointer: str) -> None:
        """Raises `NotEnforceable` if the value at `pointer` already has all the conditions that it may."""
        value_pointer = _IN_PLACE_STEPS.sub("", pointer, count=1)
        self._num_conditions[value_pointer] += 1
        if self._num_conditions[value_pointer] > _MAX_CONDITIONS:
            raise NotEnforceable

    # Keywords for any type.

    def _reference(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        target = self._document.resolve(schema, keyword)
        if target is None:
            if keyword == "$ref" and schema[keyword].startswith("#"):
                # The schema is broken, and llguidance says where.
                return {keyword: schema[keyword]}
            raise NotEnforceable
        if target not in self._definition_names:
            self._definition_names[target] = f"ref{len(self._definition_names)}"
            self._pending_definitions.append(target)
        return {"$ref": f"#/$defs/{self._definition_names[target]}"}

    def _values(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        if _has_inexact_integer(schema[keyword]):
            raise NotEnforceable
        return {keyword: schema[keyword]}

    def _subschema_list(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        subschemas = self._rewrite_list(schema, pointer, keyword)
        is_intersection = keyword == "allOf" and len(subschemas) > 1
        if is_intersection and REFERENCE_SIBLINGS in self._skipped and _referring_keyword(schema):
            self._leave_out(pointer, keyword)
            del subschemas[1:]
        return {keyword: subschemas}

    def _one_of(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        branches = self._rewrite_list(schema, pointer, keyword)
        if self._is_compilable or branches_are_disjoint(self._document, schema, required=[]):
            return {"anyOf": branches}
        try:
            if "discriminator" in schema and REFERENCE_SIBLINGS not in self._skipped:
                # Pydantic does not list a tag that has a default as required, but reads no value without it.
                required = [schema["discriminator"]["propertyName"]]
                if branches_are_disjoint(self._document, schema, required):
                    return {"anyOf": branches, "allOf": [{"required": required}]}
            if len(branches) > _MAX_OVERLAPPING_BRANCHES or "not" in self._skipped:
                raise NotEnforceable
            complements = list(map(self._negate, schema[keyword]))
            self._count_condition(pointer)
        except (NotEnforceable, *_MALFORMED):
            self._leave_out(pointer, keyword)
            return {"anyOf": branches}
        exclusive_branches = [
            {"allOf": [branch, *complements[:index], *complements[index + 1 :]]}
            for index, branch in enumerate(branches)
        ]
        return {"anyOf": exclusive_branches}

    def _not(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        complement = self._negate(schema[keyword])
        self._count_condition(pointer)
        return {"allOf": [complement]}

    def _if(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        if "then" not in schema and "else" not in schema:
            return {}
        complement = self._negate(schema[keyword])
        self._count_condition(pointer)
        when_true = [self._rewrite_member(schema, pointer, key) for key in ("if", "then") if key in schema]
        when_false = [complement]
        if "else" in schema:
            when_false.append(self._rewrite_member(schema, pointer, "else"))
        return {"allOf": [{"anyOf": [{"allOf": when_true}, {"allOf": when_false}]}]}

    # Keywords for numbers and strings.

    def _number(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        """Handles every keyword whose value is a bound or a count."""
        value = schema[keyword]
        if isinstance(value, bool) and keyword.startswith("exclusive"):
            # In draft 4 it is a flag on the inclusive bound.
            if not value:
                return {}
            value = schema[keyword.removeprefix("exclusive").lower()]
        type_ = KEYWORD_TYPES[keyword]
        if keyword in COUNTS and value == int(value):
            value = int(value)
        elif keyword in BOUNDS and schema.get("type") == "integer":
            type_ = "integer"
            value = min(value, _MAX_INTEGER_BOUND) if "aximum" in keyword else max(value, -_MAX_INTEGER_BOUND)
        if not self._is_supported({"type": type_, keyword: value}):
            raise NotEnforceable
        if keyword == "minProperties" and _may_repeat_keys(schema):
            self._leave_out(pointer, keyword)
        return {keyword: value}

    def _pattern(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        if self._supports_patterns(schema, [schema[keyword]]):
            return {keyword: schema[keyword]}
        patterns, is_exact = rewrite_pattern(schema[keyword])
        supported: list[str] = []
        for pattern in patterns:
            if self._supports_patterns(schema, [*supported, pattern]):
                supported.append(pattern)
        if not is_exact or supported != patterns:
            self._leave_out(pointer, keyword)
        return {"allOf": [{"pattern": pattern} for pattern in supported]}

    def _supports_patterns(self, schema: Keywords, patterns: list[str]) -> bool:
        """Returns whether llguidance can intersect the patterns, and the lengths that `schema` allows."""
        parts: list[Schema] = [{"pattern": pattern} for pattern in patterns]
        for keyword in ("minLength", "maxLength", "format"):
            if keyword in schema and self._is_supported(part := {"type": "string", keyword: schema[keyword]}):
                parts.append(part)
        return self._is_supported({"type": "string", "allOf": parts})

    def _format(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        name = schema[keyword]
        if self._is_supported({"type": "string", keyword: name}):
            return {keyword: name}
        return _missing_format(schema, name)

    def _content_encoding(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        return _missing_format(schema, schema[keyword])

    # Keywords for arrays.

    def _items(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        if not isinstance(schema[keyword], list):
            return {keyword: self._rewrite_member(schema, pointer, keyword)}
        result = {"prefixItems": self._rewrite_list(schema, pointer, keyword)}
        # Before 2020-12, a tuple's elements were in `items`, and the rest in `additionalItems`.
        if keyword == "items" and "additionalItems" in schema:
            result["items"] = self._rewrite_member(schema, pointer, "additionalItems")
        return result

    def _unique_items(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        equivalent = equivalents.unique_items(self._document, schema)
        return {} if equivalent is True else {"allOf": [equivalent]}

    def _contains(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        min_count = schema.get("minContains", 1)
        if min_count or "maxContains" in schema:
            self._leave_out(pointer, keyword)
        return {"allOf": [{"minItems": int(min_count)}]}

    def _unevaluated_items(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        is_tuple = isinstance(schema.get("items", []), list)
        if (
            schema[keyword] in (True, {})
            or not is_tuple
            or ("items" in schema and "additionalItems" in schema)
        ):
            return {}
        if any(key in schema for key in (*equivalents.IN_PLACE_APPLICATORS, "contains")):
            raise NotEnforceable
        return {"items": self._rewrite_member(schema, pointer, keyword)}

    # Keywords for objects.

    def _properties(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        members = schema[keyword]
        pointer = child_pointer(pointer, keyword)
        return {keyword: {name: self._rewrite_member(members, pointer, name) for name in members}}

    def _pattern_properties(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        if not self._supports_key_patterns(schema):
            raise NotEnforceable
        return self._properties(schema, pointer, keyword)

    def _supports_key_patterns(self, schema: Keywords) -> bool:
        if "patternProperties" not in schema:
            return True
        probe = {"type": "object", "patternProperties": dict.fromkeys(schema["patternProperties"], True)}
        return "patternProperties" not in self._skipped and self._is_supported(probe)

    def _additional_properties(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        additional = self._rewrite_member(schema, pointer, keyword)
        if self._supports_key_patterns(schema):
            return {keyword: additional}
        # The keys that the patterns matched now count as additional, and their values must stay allowed.
        by_pattern = self._properties(schema, pointer, "patternProperties")["patternProperties"]
        return {keyword: {"anyOf": [additional, *by_pattern.values()]}}

    def _property_names(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        equivalent, is_exact = equivalents.property_names(self._document, schema[keyword])
        if not is_supported(equivalent):
            raise NotEnforceable
        if not is_exact:
            self._leave_out(pointer, keyword)
        return {} if equivalent is True else {"allOf": [equivalent]}

    def _dependencies(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        conditions = []
        for name, dependency in schema[keyword].items():
            self._count_condition(pointer)
            if isinstance(dependency, list):
                consequence = {"required": dependency}
            else:
                consequence = self._rewrite_member(schema[keyword], child_pointer(pointer, keyword), name)
            present = {"type": "object", "required": [name], "allOf": [consequence]}
            conditions.append({"anyOf": [{"properties": {name: False}}, present]})
        return {"allOf": conditions}

    def _unevaluated_properties(self, schema: Keywords, pointer: str, keyword: str) -> Keywords:
        if schema[keyword] in (True, {}) or "additionalProperties" in schema:
            return {}
        names = equivalents.evaluated_properties(self._document, schema)
        others = self._rewrite_member(schema, pointer, keyword)
        return {"allOf": [{"properties": dict.fromkeys(names, True), "additionalProperties": others}]}


def _missing_format(schema: Keywords, name: str) -> Keywords:
    """Returns the keywords that replace a format which llguidance lacks, or raises `NotEnforceable`."""
    has_pattern = any("pattern" in part for part in (schema, *schema.get("allOf", ())))
    equivalent = format_schema(name, has_pattern)
    if equivalent is None:
        raise NotEnforceable
    return {"allOf": [equivalent]} if equivalent else {}


def _referring_keyword(schema: Schema) -> str | None:
    """Returns the first keyword through which a reference applies to the same value as `schema`."""
    if not isinstance(schema, dict):
        return None
    for keyword, value in schema.items():
        is_list = keyword in ("allOf", "anyOf", "oneOf") and isinstance(value, list)
        if keyword in REFERENCES or (is_list and any(map(_referring_keyword, value))):
            return str(keyword)
    return None


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_has_inexact_integer, value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


def _may_repeat_keys(schema: Keywords) -> bool:
    """Returns whether an object could reach `minProperties` by writing one unlisted key several times."""
    is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
    return is_open and bool(schema["minProperties"] > len(schema.get("required", ())) + 1)
