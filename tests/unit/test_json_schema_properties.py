"""Random schemas and patterns, with jsonschema and Python's `re` as the oracles.

A rewritten schema never forbids a valid value, and allows an invalid one only if it names a keyword.
"""

import contextlib
import itertools
import random
import re

import jsonschema
import pytest

from support.schemas import allows, matcher_of
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.chat.json_schema.document import BOUNDS, KEYWORD_TYPES
from triptych.tokenizer.chat.json_schema.preparer import is_plain
from triptych.tokenizer.chat.json_schema.worker import fit_schema

NUM_CASES = 200
NAMES = ["a", "not", "format"]
SCALARS = [None, True, False, 0, 1, 2, 1.5, -3, "", "a", "ab", "b", "not"]
VALUES = [
    *SCALARS,
    *([], ["a"], [1], ["a", "a"], ["a", "b"], ["b", "a"], [1, "a"], [1, True], [1, 2, 1], [[]], {}),
    *({name: value} for name in [*NAMES, "b"] for value in (1, "a", None, [], ["a", "a"])),
    *({"a": value, name: 1} for name in ("not", "format", "b") for value in (1, "a")),
]


def random_schema(rng, depth):
    def subschema():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def subschemas():
        return [subschema() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    leaves = {
        "type": lambda: rng.choice(["object", "array", "string", "integer", "number", ["string", "null"]]),
        "const": lambda: rng.choice(SCALARS),
        "enum": lambda: rng.sample(SCALARS, 3),
        "required": names,
        "pattern": lambda: rng.choice(["^a", "^(?!a)", "^(?=a).b", "a(?!b)"]),
        "dependentRequired": lambda: {rng.choice(NAMES): names()},
        "uniqueItems": lambda: rng.random() < 0.8,
    }
    for keyword in ("minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"):
        leaves[keyword] = lambda: rng.randint(0, 2)
    leaves |= dict.fromkeys(("minProperties", "maxProperties"), lambda: rng.randint(0, 2))
    branches = {
        **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), subschemas),
        **dict.fromkeys(("not", "if", "then", "else", "items", "contains", "propertyNames"), subschema),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties", "unevaluatedItems"), subschema),
        "properties": lambda: {name: subschema() for name in names()},
        "dependentSchemas": lambda: {rng.choice(NAMES): subschema()},
        "patternProperties": lambda: {
            key: subschema() for key in rng.sample(["^a", "^n", "t$", "^(?!a)"], 2)
        },
        "$ref": lambda: "#/$defs/leaf",
    }
    makers = leaves | branches if depth else leaves
    keywords = rng.sample(list(makers), rng.randint(1, 2 + depth))
    if "if" in keywords:
        keywords.append(rng.choice(["then", "else"]))
    return {keyword: makers[keyword]() for keyword in keywords}


def allows_in_some_order(matcher, value):
    if not isinstance(value, dict):
        return allows(matcher, value)
    return any(allows(matcher, dict(members)) for members in itertools.permutations(value.items()))


def test_random_schemas_are_enforced_exactly_unless_a_keyword_is_named():
    num_exact = 0
    for seed in range(NUM_CASES):
        rng = random.Random(seed)
        schema = random_schema(rng, depth=2) | {"$defs": {"leaf": random_schema(rng, depth=0)}}
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        try:
            rewritten, unenforced = fit_schema(schema, "schema", is_strict=False)
        except InvalidRequest:
            assert not any(map(is_valid, VALUES)), schema
            continue
        matcher = matcher_of(schema if is_plain(schema) else rewritten)
        num_exact += not unenforced
        for value in VALUES:
            is_allowed = allows_in_some_order(matcher, value)
            assert is_allowed == is_valid(value) or (is_allowed and unenforced), (schema, value)
    assert num_exact > NUM_CASES / 3


@pytest.mark.parametrize("keyword", [*BOUNDS, "minLength", "maxLength", "minItems", "maxItems", "const"])
def test_not_allows_exactly_what_its_subschema_rejects(keyword):
    schema = {"not": {keyword: 1}}
    matcher = matcher_of(fit_schema(schema, "schema", is_strict=True)[0])
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert [value for value in VALUES if allows(matcher, value)] == list(filter(is_valid, VALUES))


def test_malformed_schemas_are_refused_or_rewritten_to_what_compiles():
    junk = [None, "x", "#", -1, 0.5, 10**400, True, [], [[]], [None], {}, {"a": 1}, {"a": [{}]}, {"type": 1}]
    keywords = [*KEYWORD_TYPES, "$id", "$anchor", "$schema", "then", "minContains", "discriminator"]

    def damage(value, rng):
        if isinstance(value, list):
            return [damage(element, rng) for element in value]
        if not isinstance(value, dict):
            return value
        damaged = {key: damage(member, rng) for key, member in value.items()}
        return damaged | {rng.choice(keywords): rng.choice(junk)} if rng.random() < 0.3 else damaged

    for seed in range(NUM_CASES):
        rng = random.Random(seed)
        schema = damage(random_schema(rng, depth=2) | {"$defs": {"leaf": {}}}, rng)
        is_plain(schema)
        with contextlib.suppress(InvalidRequest):
            matcher_of(fit_schema(schema, "schema", is_strict=False)[0])


@pytest.mark.parametrize(
    ("pattern", "is_exact"),
    [
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", True),
        (r"^(?!\.)(?!.*\.\.)[a.1]*$", True),
        (r"^(?=.*a)(?=.*\d).{3,}$", True),
        (r"^(?!\s*$)", True),
        (r"^(?!.*\s)", True),
        (r"^(?!.*a)", True),
        (r"^(?!.*aa)", True),
        (r"^(?!a1$|-.|0)", True),
        (r"\A[a[]{,2}\Z", True),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,1}|(?=[\d.]{1,3}0*$)\d{0,1}\.\d{0,1}0*$)", False),
        (r"^(?!a+1)a", False),
        (r"(?<!a)1", False),
        (r"^(a|1)\1$", False),
        (r"a\b", False),
        (r"^(?!a)1|-", False),
    ],
)
def test_patterns_match_as_in_python(pattern, is_exact):
    rewritten, unenforced = fit_schema({"type": "string", "pattern": pattern}, "schema", is_strict=False)
    assert unenforced == ([] if is_exact else ["/pattern"])
    matcher = matcher_of(rewritten)
    for length in range(5):
        for text in map("".join, itertools.product("a1.-\n", repeat=length)):
            # Python's $ also matches before a last newline, and JSON Schema's does not.
            matches = bool(re.search(pattern.replace("$", r"\Z"), text, re.ASCII))
            assert allows(matcher, text) == matches or not (is_exact or matches), text
