"""Resolves a request's tool choice, and writes the llguidance grammar for its tools and structured output."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llguidance import grammar_from

from triptych.core.errors import invalid
from triptych.core.json_text import read_json_object
from triptych.core.limits import MAX_JSON_FIELD_LENGTH
from triptych.core.settings import Settings
from triptych.tokenizer.chat.json_schema.preparer import is_plain
from triptych.tokenizer.chat.template import ChatTemplate
from triptych.tokenizer.parsers.reasoning import ReasoningRules
from triptych.tokenizer.parsers.tool_formats import (
    MISTRAL,
    MISTRAL_LIST,
    PLAIN_JSON,
    PYTHONIC,
    TOOL_CALL_FORMATS,
)
from triptych.tokenizer.parsers.tool_parser import ToolCallRules
from triptych.tokenizer.request import SchemaField
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED, ChatOptions, Tool, ToolChoice
from triptych.v1.inference_pb2 import StructuredOutput

Grammar = dict[str, Any]
"""One entry of llguidance's list of grammars. The first entry may refer to the others by `@name`."""

_PARAM = "structured_output"
_AUTO_ALTERNATIVES = "give 'required', 'none' or a tool's name"
_ONE_LINE_JSON = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}
"""llguidance options that fix the whitespace. Where any is allowed, a small model writes it endlessly."""


@dataclass(frozen=True)
class ResolvedToolChoice:
    """The tools that a request's output may call, and the form that the calls take."""

    tools: dict[str, Tool]
    """The tools by their fields in the request, such as `tools[0]`."""
    rules: ToolCallRules


@dataclass(frozen=True)
class RequestGrammar:
    """The grammar of a request's output, with its JSON Schemas as the request gave them."""

    source: str = ""
    """llguidance's JSON, or "" if the output is unconstrained."""
    schemas_to_rewrite: tuple[SchemaField, ...] = ()
    unenforced_keywords: tuple[str, ...] = ()
    """The fields whose schemas the grammar does not include at all."""


def resolve_tool_choice(
    options: ChatOptions, template: ChatTemplate, vocabulary: Vocabulary, settings: Settings
) -> ResolvedToolChoice | None:
    """Validates a request's tools and `tool_choice` for this model. Returns None if no tool may be called."""
    tools = {f"tools[{index}]": tool for index, tool in enumerate(options.tools)}
    is_required = options.tool_choice == TOOL_CHOICE_REQUIRED
    if options.tool_choice not in ToolChoice.values():
        raise invalid("tool_choice", f"{options.tool_choice} is unknown")
    if len({tool.name for tool in tools.values()}) < len(tools):
        raise invalid("tools", "two have the same name")
    if options.tool_name:
        if not is_required:
            raise invalid("tool_name", "it goes with TOOL_CHOICE_REQUIRED")
        tools = {param: tool for param, tool in tools.items() if tool.name == options.tool_name}
        if not tools:
            raise invalid("tool_choice", f"{options.tool_name[:128]!r} is not among the tools")
    if is_required and not tools:
        raise invalid("tool_choice", "a call is required, but there are no tools")
    if not tools or options.tool_choice == TOOL_CHOICE_NONE:
        return None

    call_format = template.tool_call_format
    if settings.tool_call_parser:
        call_format = TOOL_CALL_FORMATS[settings.tool_call_parser]
    if call_format is MISTRAL and not vocabulary.is_added("[ARGS]"):
        call_format = MISTRAL_LIST
    if not is_required and not settings.enable_auto_tool_choice:
        raise invalid("tool_choice", f"'auto' is turned off here; {_AUTO_ALTERNATIVES}")
    if not is_required and not call_format:
        raise invalid(
            "tool_choice",
            f"'auto' needs --tool-call-parser, since this model's format is unknown; {_AUTO_ALTERNATIVES}",
        )
    allows_parallel = options.parallel_tool_calls or not options.HasField("parallel_tool_calls")
    rules = ToolCallRules(
        format=call_format or PLAIN_JSON,
        is_required=is_required,
        allows_parallel=allows_parallel and not options.tool_name,
        parameters={
            tool.name: read_json_object(tool.parameters, param, settings.max_json_depth)
            for param, tool in tools.items()
        },
    )
    return ResolvedToolChoice(tools, rules)


def build_grammar(
    structured_output: StructuredOutput,
    tool_choice: ResolvedToolChoice | None,
    reasoning: ReasoningRules | None,
    vocabulary: Vocabulary,
    max_json_depth: int,
) -> RequestGrammar:
    """Returns the grammar of a request's structured output and tool calls, which follow any reasoning."""
    content = _content_grammar(structured_output, max_json_depth)
    grammars: list[Grammar] = []
    fields = []
    start_rule = _start_rule(reasoning, vocabulary)
    if tool_choice:
        has_strict_tool = any(tool.strict for tool in tool_choice.tools.values())
        # No marker shows where a pythonic call begins, so nothing could turn it into JSON.
        can_enforce_amid_text = tool_choice.rules.format is not PYTHONIC
        if not (tool_choice.rules.is_required or content or (has_strict_tool and can_enforce_amid_text)):
            return RequestGrammar(unenforced_keywords=("tools",))
        lark = _tool_calls_lark(tool_choice, vocabulary, has_content_grammar=bool(content))
        grammars.append({"lark_grammar": f"{start_rule}\n{lark}"})
        for index, (param, tool) in enumerate(tool_choice.tools.items()):
            fields.append(SchemaField(len(grammars), param, tool.strict))
            grammars.append(_arguments_grammar(tool, max_json_depth) | {"name": f"tool{index}"})
    elif content and reasoning:
        grammars.append({"lark_grammar": f"{start_rule}\noutput: @answer"})
    if content:
        fields.append(SchemaField(len(grammars), _PARAM, structured_output.strict))
        grammars.append(content | {"name": "answer"})
    if not grammars:
        return RequestGrammar()
    to_rewrite = [field for field in fields if not is_plain(grammars[field.grammar_index].get("json_schema"))]
    return RequestGrammar(json.dumps({"grammars": grammars}), tuple(to_rewrite))


def _content_grammar(structured_output: StructuredOutput, max_json_depth: int) -> Grammar | None:
    """Returns the grammar of a JSON schema, a regex or a choice of texts, or None if the request has none."""
    form = structured_output.WhichOneof("form")
    if form is None:
        return None
    if form == "json_schema":
        return _json_grammar(read_json_object(structured_output.json_schema, _PARAM, max_json_depth))
    if structured_output.ByteSize() > MAX_JSON_FIELD_LENGTH:
        raise invalid(_PARAM, f"it is longer than the limit of {MAX_JSON_FIELD_LENGTH} characters")
    if form == "regex":
        grammars = json.loads(grammar_from("regex", structured_output.regex))["grammars"]
        return dict(grammars[0])
    if not structured_output.choice.texts:
        raise invalid(_PARAM, "there must be a text to choose")
    # The choices make one terminal, since the parser takes no more than 2,000 alternatives in a rule.
    alternatives = " | ".join(map(_lark_literal, structured_output.choice.texts))
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {alternatives}"}


def _json_grammar(schema: dict[str, Any]) -> Grammar:
    return {"json_schema": schema | {"x-guidance": _ONE_LINE_JSON}}


def _arguments_grammar(tool: Tool, max_json_depth: int) -> Grammar:
    """Returns the grammar of a tool's arguments."""
    schema = read_json_object(tool.parameters, "tools", max_json_depth)
    lists_its_arguments = "properties" in schema or schema.keys() <= {"type", "title", "description"}
    if lists_its_arguments and (tool.strict or "patternProperties" not in schema):
        # A function takes the arguments that it lists, though JSON Schema would allow others.
        schema.setdefault("additionalProperties", False)
    return _json_grammar(schema | {"type": "object"})


def _start_rule(reasoning: ReasoningRules | None, vocabulary: Vocabulary) -> str:
    """Returns the Lark rules that let a model reason freely before it writes the rule `output`."""
    if not reasoning:
        return "start: output"
    start_tag = _lark_tag(reasoning.format.start, vocabulary)
    end_tag = _lark_tag(reasoning.format.end, vocabulary)
    # Where the tag is ordinary text, a lazy rule ends the reasoning at its first occurrence.
    laziness = "" if vocabulary.is_added(reasoning.format.end) else "[lazy]"
    reasoning_rule = "reasoning GAP?" if reasoning.is_open else f"({start_tag} reasoning GAP?)?"
    lines = [
        f"start: {reasoning_rule} output",
        f"reasoning{laziness}: THOUGHTS {end_tag}",
        "THOUGHTS: /(?s:.*)/",
        "GAP: /\\n{1,2}/",
    ]
    return "\n".join(lines)


def _tool_calls_lark(
    tool_choice: ResolvedToolChoice, vocabulary: Vocabulary, has_content_grammar: bool
) -> str:
    """Returns the Lark rule `output`, for one with tool calls. It refers to `@tool0`... and to `@answer`.

    A call's body is JSON in every format, since a schema can be enforced only on JSON.
    """
    rules = tool_choice.rules
    call_format = rules.format
    syntax = call_format.json_syntax

    def lark(text: str) -> str:
        return _lark_text(text, call_format.tokens, vocabulary)

    def any_call(headers: list[str]) -> str:
        return " | ".join(f"{lark(header)} @tool{index}" for index, header in enumerate(headers))

    headers = [syntax.header(tool.name) for tool in tool_choice.tools.values()]
    after_start = [(syntax.opening + header).removeprefix(call_format.start) for header in headers]
    more_calls = f"({lark(syntax.after_arguments + syntax.separator)} next_call)*"
    ending = lark(syntax.after_arguments + syntax.closing)
    lines = [
        f"first_call: {any_call(after_start)}",
        f"next_call: {any_call(headers)}",
        f"rest: {more_calls if rules.allows_parallel else ''} {ending}",
        f"calls: {lark(call_format.start)} first_call rest",
        "TEXT: /(?s:.*)/",
    ]
    if rules.is_required:
        lines.append("output: calls")
    elif has_content_grammar:
        lines.append("output: calls | @answer")
    elif vocabulary.is_added(call_format.start):
        lines.append("output: TEXT calls?")
    elif call_format.start:
        # The tag is ordinary text, so a lazy rule ends the free text at its first occurrence.
        lines.append(f"opening[lazy]: TEXT {_lark_literal(call_format.start)}")
        lines.append("output: TEXT | opening first_call rest")
    else:
        lines += [f"opening{index}[lazy]: TEXT {_lark_literal(each)}" for index, each in enumerate(headers)]
        first_call = " | ".join(f"opening{index} @tool{index}" for index in range(len(headers)))
        lines.append(f"output: TEXT | ({first_call}) rest")
    return "\n".join(lines)


def _lark_text(text: str, tags: tuple[str, ...], vocabulary: Vocabulary) -> str:
    """Returns a fixed text in Lark syntax, cut where the lexemes of JSON end.

    The lexer takes the longest match, so a longer literal would rule out any JSON answer that begins alike.
    """
    pieces = re.findall("|".join([*map(re.escape, tags), r'"[^"]*"', "[:,] ", r"[\w.:/-]+", "(?s:.)"]), text)
    return " ".join(
        _lark_tag(piece, vocabulary) if piece in tags else _lark_literal(piece) for piece in pieces
    )


def _lark_tag(tag: str, vocabulary: Vocabulary) -> str:
    """Returns a tag in Lark syntax: as a token id if it is an added token, or else as a string."""
    if vocabulary.is_added(tag):
        return f"<[{vocabulary.token_id(tag)}]>"
    return _lark_literal(tag)


def _lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
