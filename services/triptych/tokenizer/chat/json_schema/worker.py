"""The subprocess that rewrites the JSON Schemas of one request's grammar.

Its input is a line of JSON that lists `SchemaField`s as arrays, then the grammar. Its output is a line of
JSON with either the `unenforced` keywords or a refusal's `param` and `message`, then the rewritten grammar.
"""

import json
import re
from typing import Any
from urllib.parse import quote

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.limited_process import serve_once
from triptych.core.limits import MAX_JSON_FIELD_LENGTH
from triptych.tokenizer.chat.json_schema.document import SchemaDocument
from triptych.tokenizer.chat.json_schema.probes import compile_error
from triptych.tokenizer.chat.json_schema.rewriter import REFERENCE_SIBLINGS, SchemaRewriter

_MAX_NAMED_KEYWORDS = 12
_MAX_POINTER_LENGTH = 160
"""With these two limits a header stays near 2 kB, half of what nginx allows for all of a response's."""
_MAX_PROBLEM_LENGTH = 200
_FALLBACKS = (
    ("minProperties", "maxProperties"),
    ("not", "if", "dependencies", "dependentRequired", "dependentSchemas"),
    ("propertyNames",),
    ("uniqueItems",),
    ("unevaluatedProperties",),
    ("patternProperties",),
    ("pattern",),
    ("multipleOf",),
    (REFERENCE_SIBLINGS,),
)
"""Groups of keywords that llguidance enforces alone, but not in every combination."""


def fit_schema(schema: dict[str, Any], param: str, is_strict: bool) -> tuple[dict[str, Any], list[str]]:
    """Returns a schema that llguidance compiles, and the JSON Pointers of the keywords that it leaves out.

    The pointer "" means that it is unknown which those are. Raises `InvalidRequest` naming `param` if the
    schema is broken, or if it is strict and cannot be enforced.
    """
    options = schema.get("x-guidance", {})
    is_compilable = not compile_error(schema)
    rewritten, unenforced = _rewrite(SchemaDocument(schema), is_compilable)
    rewritten["x-guidance"] = options
    if error := compile_error(rewritten):
        rewritten = schema | {"x-guidance": options | {"lenient": not is_strict}}
        unenforced = [""]
        if compile_error(rewritten):
            problem = " ".join(error.split())[:_MAX_PROBLEM_LENGTH]
            raise invalid(param, f"it cannot be enforced: {problem}")
    # What llguidance takes as it is stays accepted. It passes over only annotations and rare corners.
    if is_strict and unenforced and not is_compilable:
        place, _, keyword = unenforced[0].rpartition("/")
        raise invalid(
            param,
            f"{keyword} at #{_printable(place)} cannot be enforced, as strict demands; remove it, "
            "or set strict to false to have the rest of the schema enforced",
        )
    return rewritten, unenforced


def _rewrite(document: SchemaDocument, is_compilable: bool) -> tuple[dict[str, Any], list[str]]:
    """Rewrites a document, skipping only the groups of `_FALLBACKS` with which it does not compile."""

    def attempt(groups: list[tuple[str, ...]]) -> tuple[dict[str, Any], list[str]]:
        rewriter = SchemaRewriter(document, {keyword for group in groups for keyword in group}, is_compilable)
        rewritten = rewriter.rewrite_document()
        return rewritten, list(dict.fromkeys(rewriter.unenforced))

    def compiles(result: tuple[dict[str, Any], list[str]]) -> bool:
        return not compile_error(result[0])

    complete = attempt([])
    error = compile_error(complete[0])
    if not error or (error.startswith("Unsatisfiable") and not is_compilable):
        return complete
    skipped: list[tuple[str, ...]] = list(_FALLBACKS)
    best = attempt(skipped)
    if not compiles(best):
        return complete
    for group in reversed(_FALLBACKS):
        fewer = [other for other in skipped if other != group]
        if compiles(result := attempt(fewer)):
            skipped = fewer
            best = result
    return best


def name_keywords(unenforced: list[tuple[str, str]]) -> list[str]:
    """Formats (field, pointer) pairs as `GenerateResponse.unenforced_keywords`, within its bounds."""
    first_of_each_keyword: dict[str, tuple[str, str]] = {}
    for entry in unenforced:
        first_of_each_keyword.setdefault(entry[1].rpartition("/")[2], entry)
    entries = list(dict.fromkeys([*first_of_each_keyword.values(), *unenforced]))
    names = [f"{param}#{_printable(pointer)}" if pointer else param for param, pointer in entries]
    if len(names) > _MAX_NAMED_KEYWORDS:
        names[_MAX_NAMED_KEYWORDS:] = [f"+{len(names) - _MAX_NAMED_KEYWORDS} more"]
    return names


def _printable(pointer: str) -> str:
    """Percent-encodes a pointer, and cuts out the middle of a long one."""
    text = quote(pointer, safe="/$")
    if len(text) <= _MAX_POINTER_LENGTH:
        return text
    half = _MAX_POINTER_LENGTH // 2
    start = re.sub("%.?$", "", text[: half - 3])
    return f"{start}...{text[-half:]}"


def _rewrite_grammar(data: bytes) -> bytes:
    fields, _, source = data.partition(b"\n")
    grammars = json.loads(source)["grammars"]
    unenforced = []
    try:
        for grammar_index, param, is_strict in json.loads(fields):
            grammar = grammars[grammar_index]
            grammar["json_schema"], pointers = fit_schema(grammar["json_schema"], param, is_strict)
            unenforced += [(param, pointer) for pointer in pointers]
    except InvalidRequest as error:
        return json.dumps({"param": error.param, "message": error.message}).encode()
    rewritten = json.dumps({"grammars": grammars})
    if len(rewritten) > 2 * len(source) + MAX_JSON_FIELD_LENGTH:
        raise MemoryError("the rewritten grammar is too large")
    return f"{json.dumps({'unenforced': name_keywords(unenforced)})}\n{rewritten}".encode()


if __name__ == "__main__":
    serve_once(_rewrite_grammar)
