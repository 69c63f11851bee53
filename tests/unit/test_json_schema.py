"""The schemas that Pydantic and Zod write are enforced, and what cannot be is named."""

import datetime
import enum
import pathlib
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from jsonschema_specifications import REGISTRY
from pydantic import Field

from support.schemas import allows, matcher_of, sample
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.chat.json_schema.document import KEYWORD_TYPES
from triptych.tokenizer.chat.json_schema.preparer import is_plain
from triptych.tokenizer.chat.json_schema.worker import fit_schema, name_keywords

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER = {"type": "integer"}
NULL = {"type": "null"}


class Color(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf"]


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch"]
    child: Annotated["Leaf | Branch", Field(discriminator="kind")]


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal[1] = 1


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal[2] = 2


def enforced(schema):
    """Returns the matcher of a schema that must be enforced in full."""
    rewritten, unenforced = fit_schema(schema, "schema", is_strict=True)
    assert not unenforced
    return matcher_of(schema if is_plain(schema) else rewritten)


@pytest.mark.parametrize(
    "annotation",
    [
        set[Color],
        dict[Color, bool],
        dict[uuid.UUID, bool],
        dict[datetime.date, bool],
        dict[Annotated[str, Field(min_length=2, max_length=3)], bool],
        pathlib.Path,
        bytes,
        pydantic.SecretStr,
        pydantic.UUID4,
        pydantic.IPvAnyAddress,
        Annotated[Cat | Dog, Field(discriminator="kind")],
        Annotated[float, Field(gt=0, le=0.5)],
        Annotated[int, Field(ge=-(2**63), lt=2**63)],
        Branch,
    ],
    ids=str,
)
def test_pydantic_reads_whatever_its_strict_schema_allows(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    matcher = enforced(adapter.json_schema())
    rng = np.random.default_rng(0)
    texts = list(filter(None, (sample(matcher, rng) for _ in range(10))))
    assert texts
    for text in texts:
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"items": {"enum": ["a", "b"]}, "uniqueItems": True}, ["b", "a"], ["a", "a"]),
        ({"propertyNames": {"type": "string"}, "additionalProperties": INTEGER}, {"a": 1}, {"a": "x"}),
        ({"propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a"),
        ({"type": "string", "format": "e164", "pattern": r"^\+\d+$"}, "+1", "1"),
        ({"type": "string", "pattern": "^[^]$"}, "\n", "ab"),
        ({"type": "string", "contentEncoding": "base64"}, "QQ==", "Q"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0.001, 0),
        ({"oneOf": [{"const": number} for number in range(9)]}, 8, 9),
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        (
            {"properties": {"not": INTEGER, "format": {"const": {"if": 1}}}},
            {"format": {"if": 1}},
            {"not": ""},
        ),
        ({"properties": {"a": {"type": "string", "required": True}}}, {"a": ""}, {"a": 1}),
        ({"$ref": "#/parts/a%20b", "parts": {"a b": {"not": NULL}}}, 1, None),
        ({"$id": "urn:a", "$ref": "#n", "$defs": {"a": {"$anchor": "n", "not": NULL}}}, 1, None),
        ({"$dynamicAnchor": "n", "type": "array", "items": {"$dynamicRef": "#n"}}, [[]], [1]),
        ({"type": "array", "items": {"type": "array", "$ref": "#"}}, [[]], [1]),
        (DRAFT_4 | {"const": 1}, 1, 2),
        (DRAFT_4 | {"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (DRAFT_4 | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        (DRAFT_7 | {"items": [INTEGER], "additionalItems": NULL}, [1, None], [1, 1]),
        (DRAFT_7 | {"prefixItems": [INTEGER]}, [1], ["a"]),
    ],
)
def test_keyword_is_rewritten_to_an_equivalent(schema, valid, invalid):
    matcher = enforced(schema)
    assert allows(matcher, valid)
    assert not allows(matcher, invalid)


UNIQUE = {"type": "array", "uniqueItems": True}
RECURSIVE = {"type": "object", "properties": {"a": {"$ref": "#", "required": ["a"]}}}


@pytest.mark.parametrize(
    ("schema", "pointer", "valid"),
    [
        ({"properties": {"a/b": UNIQUE}}, "/properties/a~1b/uniqueItems", {"a/b": [1, 2]}),
        ({"$ref": "#/$defs/a", "$defs": {"a": UNIQUE, "unused": UNIQUE}}, "/$defs/a/uniqueItems", []),
        ({"type": "string", "format": "zoneinfo"}, "/format", "UTC"),
        ({"type": "string", "pattern": "a)b"}, "/pattern", "a"),
        ({"type": "number", "maximum": 1e308}, "/maximum", 1),
        ({"not": UNIQUE}, "/not", [1, 1]),
        ({"if": UNIQUE, "then": False}, "/if", [1, 1]),
        ({"contains": INTEGER}, "/contains", ["a", 1]),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, "/maxProperties", {"b": 1}),
        (
            {"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False},
            "/patternProperties",
            {"a": 1},
        ),
        ({"$ref": "other.json"}, "/$ref", 1),
        (RECURSIVE, "/properties/a/required", {}),
    ],
)
def test_keyword_without_an_equivalent_is_named_or_under_strict_refused(schema, pointer, valid):
    assert not is_plain(schema)
    rewritten, unenforced = fit_schema(schema, "schema", is_strict=False)
    assert unenforced == [pointer]
    assert allows(matcher_of(rewritten), valid)
    place, keyword = pointer.rsplit("/", 1)
    with pytest.raises(InvalidRequest, match=re.escape(f"schema: {keyword} at #{place} cannot be enforced")):
        fit_schema(schema, "schema", is_strict=True)


def test_strict_still_takes_what_llguidance_compiles():
    schema = pydantic.TypeAdapter(pydantic.Json[int]).json_schema()
    assert fit_schema(schema, "schema", is_strict=True)[1] == ["/contentMediaType", "/contentSchema"]


def test_every_keyword_of_every_draft_is_handled_or_is_an_annotation():
    keywords = set()
    for uri in REGISTRY:
        if "draft-03" not in uri:
            keywords |= set(REGISTRY.contents(uri).get("properties", ()))
    assert keywords >= set(jsonschema.Draft202012Validator.VALIDATORS)
    annotations = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    structure = {"id", "$id", "$schema", "$comment", "$vocabulary", "$defs", "definitions"}
    anchors = {"$anchor", "$dynamicAnchor", "$recursiveAnchor"}
    read_with_another = {"then", "else", "additionalItems", "minContains", "maxContains"}
    assert keywords - set(KEYWORD_TYPES) == annotations | structure | anchors | read_with_another


def test_names_are_bounded_and_safe_in_a_header():
    unenforced = [("tools[127]", f"/properties/{'語, ' * 500}{index}/uniqueItems") for index in range(999)]
    names = name_keywords([*unenforced, ("tools[0]", "/format")])
    assert names[0].endswith("0/uniqueItems")
    assert names[1] == "tools[0]#/format"
    assert names[-1] == "+988 more"
    assert all(re.fullmatch(r"[!-+\--~]+", name) for name in names[:-1])
    assert len(", ".join(names)) < 2400
