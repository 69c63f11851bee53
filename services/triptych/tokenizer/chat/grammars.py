"""Writes the llguidance grammar for a request's structured output and its tools."""

import json
from typing import Any

from llguidance import grammar_from

from triptych.core.errors import invalid
from triptych.core.json_text import read_json_object
from triptych.core.limits import MAX_JSON_FIELD_LENGTH
from triptych.tokenizer.chat.call_parser import CLOSE, OPEN
from triptych.tokenizer.chat.tool_use import ToolUse
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import Tool
from triptych.v1.inference_pb2 import StructuredOutput

Grammar = dict[str, Any]
_PARAM = "structured_output"
# Where any white space is allowed, a small model writes it until the limit.
_ONE_LINE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}


def write_grammar(
    output: StructuredOutput, use: ToolUse | None, vocabulary: Vocabulary, max_depth: int
) -> str:
    """Empty if any answer will do."""
    answer = _answer(output, max_depth)
    if use and (use.rules.only_calls or answer or any(tool.strict for tool in use.tools)):
        grammars = [{"lark_grammar": _calls(use, vocabulary, or_answer=bool(answer))}]
        grammars += [
            _arguments(tool, max_depth) | {"name": f"tool{index}"} for index, tool in enumerate(use.tools)
        ]
        grammars += [answer | {"name": "answer"}] if answer else []
    else:
        grammars = [answer] if answer else []
    return json.dumps({"grammars": grammars}) if grammars else ""


def _answer(output: StructuredOutput, max_depth: int) -> Grammar | None:
    form = output.WhichOneof("form")
    if form is None:
        return None
    if form == "json_schema":
        return _json(read_json_object(output.json_schema, _PARAM, max_depth))
    if output.ByteSize() > MAX_JSON_FIELD_LENGTH:
        raise invalid(_PARAM, f"it is longer than the limit of {MAX_JSON_FIELD_LENGTH} characters")
    if form == "regex":
        return dict(json.loads(grammar_from("regex", output.regex))["grammars"][0])
    if not output.choice.texts:
        raise invalid(_PARAM, "there must be a text to choose")
    # As one terminal: the parser takes no more than 2,000 alternatives of a rule.
    return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, output.choice.texts))}


def _json(schema: dict[str, Any], **options: bool) -> Grammar:
    return {"json_schema": schema | {"x-guidance": _ONE_LINE | options}}


def _arguments(tool: Tool, max_depth: int) -> Grammar:
    schema = read_json_object(tool.parameters, "tools", max_depth)
    closed = "properties" in schema or not schema.keys() - {"type", "title", "description"}
    if closed and (tool.strict or "patternProperties" not in schema):
        # A function takes the arguments that it lists, though JSON Schema would allow others.
        schema.setdefault("additionalProperties", False)
    return _json(schema | {"type": "object"}, lenient=not tool.strict, coerce_one_of=not tool.strict)


def _calls(use: ToolUse, vocabulary: Vocabulary, or_answer: bool) -> str:
    def tag(text: str) -> str:
        return f"<[{vocabulary.token_id(text)}]>" if vocabulary.is_added(text) else _literal(text)

    heads = (_literal(f'{{"name": "{tool.name}", "arguments": ') for tool in use.tools)
    lines = ["body: (" + " | ".join(f"{head} @tool{index}" for index, head in enumerate(heads)) + ') "}"']
    if use.rules.tagged:
        lines += [f'rest: "\\n" body "\\n" {tag(CLOSE)}', f"call: {tag(OPEN)} rest"]
    else:
        lines += ["call: body"]
    further = ' ("\\n" call)*' if use.rules.several else ""
    if use.rules.only_calls or or_answer:
        return "\n".join([f"start: call{further}" + ("" if use.rules.only_calls else " | @answer"), *lines])
    # Free text, until a call begins.
    lines += ["TEXT: /(?s:.*)/"]
    if vocabulary.is_added(OPEN):
        return "\n".join([f"start: TEXT (call{further})?", *lines])
    return "\n".join([f"start: TEXT | opening rest{further}", f"opening[lazy]: TEXT {tag(OPEN)}", *lines])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
