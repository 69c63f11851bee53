"""The ways in which models write tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import regex

from triptych.tokenizer.parsers.arguments import ArgumentsParser, JsonArguments
from triptych.tokenizer.parsers.gemma import QUOTE, GemmaArguments
from triptych.tokenizer.parsers.pythonic import PythonicArguments
from triptych.tokenizer.parsers.qwen_xml import QwenXmlArguments


@dataclass(frozen=True)
class JsonSyntax:
    """The text around calls whose arguments are JSON, as grammars enforce it and as histories show it."""

    before_name: str
    after_name: str
    after_arguments: str
    separator: str
    opening: str = ""
    closing: str = ""

    def header(self, name: str) -> str:
        """Returns a call's text up to its arguments."""
        return self.before_name + name + self.after_name

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Returns the text of calls, each given as its tool's name and its arguments' JSON."""
        texts = (self.header(name) + arguments + self.after_arguments for name, arguments in calls)
        return self.opening + self.separator.join(texts) + self.closing


@dataclass(frozen=True)
class ToolCallFormat:
    """How a family of models writes calls.

    Calls that have an `end` tag are read by `arguments_parser` or as Hermes' JSON, and others by `pattern`.
    """

    json_syntax: JsonSyntax
    start: str = ""
    end: str = ""
    arguments_parser: type[ArgumentsParser] = JsonArguments
    inner_tokens: tuple[str, ...] = ()
    """The special tokens within a call."""
    pattern: "regex.Pattern[str] | None" = None
    """Matches a call's beginning.

    The groups are `name`, the first character of the `arguments` if they can be streamed, and the first
    character of the call's `object` if it is written as one.
    """
    list_pattern: "regex.Pattern[str] | None" = None
    """As `pattern`, for a call that directly follows another, with the separator between them."""

    @property
    def tokens(self) -> tuple[str, ...]:
        """The markers that may be special tokens, which a parser must be shown."""
        return tuple(filter(None, (self.start, self.end, *self.inner_tokens)))


def _tagged(start: str, end: str, arguments_parser: type[ArgumentsParser], *inner: str) -> ToolCallFormat:
    syntax = JsonSyntax(f'{start}\n{{"name": "', '", "arguments": ', f"}}\n{end}", separator="\n")
    return ToolCallFormat(syntax, start, end, arguments_parser, inner)


def _compile(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern, regex.VERBOSE)


_JSON_CALL = r"""
    (?P<object>\{) \s* (?: "type" \s*:\s* "function" \s*,\s* )?
    (?: "name" \s*:\s* "(?P<name>[^"\\]{1,128})" \s*
        (?: , \s* "(?:arguments|parameters)" \s*:\s* (?: (?P<arguments>\{) | ["n] ) | \} )
      | "(?:arguments|parameters)" )
"""
_PYTHON_CALL = r"(?P<name>[\w.:/-]{1,128}) \( \s* (?P<arguments> \) | [\w.-]{1,256} \s* = )"
_MISTRAL_CALL = r"""
    (?P<name>[\w.:/-]{1,128}) \s* (?: \[CALL_ID\] \w* )? (?: \[ARGS\] \s* )? (?P<arguments>\{)
"""
_NEXT_JSON_CALL = rf"\s* (?:[;,]\s*)? {_JSON_CALL}"

HERMES = _tagged("<tool_call>", "</tool_call>", JsonArguments)
QWEN_XML = _tagged("<tool_call>", "</tool_call>", QwenXmlArguments)
GEMMA = _tagged("<|tool_call>", "<tool_call|>", GemmaArguments, QUOTE)
LLAMA_JSON = ToolCallFormat(
    JsonSyntax('{"name": "', '", "parameters": ', "}", separator="; "),
    pattern=_compile(rf"(?:\[\s*)? {_JSON_CALL}"),
    list_pattern=_compile(_NEXT_JSON_CALL),
)
PYTHONIC = replace(
    LLAMA_JSON,
    arguments_parser=PythonicArguments,
    pattern=_compile(rf"\[\s* {_PYTHON_CALL} | (?:\[\s*)? {_JSON_CALL}"),
    list_pattern=_compile(rf"\s*,\s* {_PYTHON_CALL} | {_NEXT_JSON_CALL}"),
)
PLAIN_JSON = replace(LLAMA_JSON, json_syntax=JsonSyntax('{"name": "', '", "arguments": ', "}", "\n"))
"""What a model of an unknown format is made to write when a call is required."""
MISTRAL = ToolCallFormat(
    JsonSyntax("[TOOL_CALLS]", "[ARGS]", "", separator=""),
    start="[TOOL_CALLS]",
    inner_tokens=("[ARGS]", "[CALL_ID]"),
    pattern=_compile(rf"\[TOOL_CALLS\] \s* (?: {_MISTRAL_CALL} | (?:\[\s*)? {_JSON_CALL} )"),
    list_pattern=_compile(_NEXT_JSON_CALL),
)
MISTRAL_LIST = replace(
    MISTRAL, json_syntax=replace(PLAIN_JSON.json_syntax, separator=", ", opening="[TOOL_CALLS][", closing="]")
)
"""The format of Mistral's models from before the token [ARGS]. The two are parsed alike."""

TOOL_CALL_FORMATS = {
    "hermes": HERMES,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
    "mimo": QWEN_XML,
    "gemma4": GEMMA,
    "mistral": MISTRAL,
    "llama3_json": LLAMA_JSON,
    "llama4_json": LLAMA_JSON,
    "pythonic": PYTHONIC,
    "llama4_pythonic": PYTHONIC,
}
"""The format of each value of `--tool-call-parser`."""
