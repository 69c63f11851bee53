"""Has a request's JSON Schemas rewritten in a subprocess, unless llguidance enforces them as they are."""

import json
import re
from dataclasses import astuple, replace
from typing import Any

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.limited_process import LimitedProcessPool, LimitExceeded
from triptych.tokenizer.chat.json_schema.document import (
    BOUNDS,
    KEYWORD_TYPES,
    MAX_EXACT_INTEGER,
    Schema,
    corrected_bound,
)
from triptych.tokenizer.request import ProcessedRequest

_WORKER_MODULE = f"{__package__}.worker"
_MAX_CPU_SECONDS = 10
"""Twice the decoder's limit, since the worker compiles a schema both before and after rewriting it."""
_PLAIN_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_PLAIN_REFERENCE = re.compile(r"#(?:/(?:\$defs|definitions)/[\w.-]+)?")


class SchemaPreparer:
    """Fits the JSON Schemas in requests' grammars to llguidance."""

    def __init__(self) -> None:
        self._pool = LimitedProcessPool(_WORKER_MODULE, _MAX_CPU_SECONDS)

    async def prepare(self, request: ProcessedRequest) -> ProcessedRequest:
        """Returns the request with its schemas rewritten, and their unenforced keywords named."""
        if not request.schemas_to_rewrite:
            return request
        fields = json.dumps(list(map(astuple, request.schemas_to_rewrite)))
        try:
            result = await self._pool.run(f"{fields}\n{request.sampling.grammar}".encode())
        except LimitExceeded as error:
            problem = f"it cannot be enforced: it {error} to compile"
            raise invalid(request.param_names["grammar"], problem) from None
        first_line, _, grammar = result.output.partition(b"\n")
        report = json.loads(first_line)
        if "message" in report:
            raise InvalidRequest(report["message"], report["param"])
        return replace(
            request,
            sampling=replace(request.sampling, grammar=grammar.decode()),
            output=replace(request.output, unenforced_keywords=tuple(report["unenforced"])),
            schemas_to_rewrite=(),
        )


def is_plain(schema: Schema, is_root: bool = True) -> bool:
    """Returns whether a schema has only keywords that llguidance always enforces. Most schemas do."""
    if not isinstance(schema, dict):
        return True
    keywords = [key for key in schema if key in KEYWORD_TYPES]
    if len(keywords) > 1 and not is_root and ("$ref" in schema or "anyOf" in schema):
        # llguidance cannot intersect a recursive reference with anything.
        return False
    if corrected_bound(schema):
        return False
    if keywords == ["const"]:
        # Alone it is ignored if `$schema` names draft 4.
        return False
    return all(_is_plain_member(key, value) for key, value in schema.items())


def _is_plain_member(key: str, value: Any) -> bool:
    if key in ("properties", "$defs", "definitions"):
        return isinstance(value, dict) and all(is_plain(member, is_root=False) for member in value.values())
    if key == "anyOf":
        return isinstance(value, list) and all(is_plain(branch, is_root=False) for branch in value)
    if key in ("items", "additionalProperties"):
        return not isinstance(value, list) and is_plain(value, is_root=False)
    if key == "$ref":
        return bool(_PLAIN_REFERENCE.fullmatch(str(value)))
    if key in ("const", "enum"):
        choices = value if key == "enum" and isinstance(value, list) else [value]
        return all(isinstance(choice, str | None) or _is_plain_number(choice) for choice in choices)
    if key in BOUNDS:
        return _is_plain_number(value)
    if key in _PLAIN_COUNTS:
        return isinstance(value, int) and 0 <= value < 2**31
    if key == "required":
        return isinstance(value, list)
    # Without their main keywords these do nothing, but llguidance refuses them.
    is_leftover = key in ("then", "else", "minContains", "maxContains", "$dynamicAnchor", "$recursiveAnchor")
    return key == "type" or not (key in KEYWORD_TYPES or is_leftover)


def _is_plain_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= MAX_EXACT_INTEGER
