"""The ways in which models write tool calls."""

from dataclasses import dataclass

from triptych.tokenizer.parsers.arguments import ArgumentsParser, JsonArguments
from triptych.tokenizer.parsers.gemma import QUOTE, GemmaArguments
from triptych.tokenizer.parsers.qwen_xml import QwenXmlArguments


@dataclass(frozen=True)
class ToolCallFormat:
    """The tags around a call, and its syntax between them. A call in Hermes' JSON is read in any format."""

    start: str
    end: str
    arguments_parser: type[ArgumentsParser]
    inner_tokens: tuple[str, ...] = ()
    """The special tokens within a call, which the parser must be shown."""


HERMES = ToolCallFormat("<tool_call>", "</tool_call>", JsonArguments)
QWEN_XML = ToolCallFormat("<tool_call>", "</tool_call>", QwenXmlArguments)
GEMMA = ToolCallFormat("<|tool_call>", "<tool_call|>", GemmaArguments, inner_tokens=(QUOTE,))

TOOL_CALL_FORMATS = {"hermes": HERMES, "qwen3_coder": QWEN_XML, "qwen3_xml": QWEN_XML, "gemma4": GEMMA}
"""The format of each value of `--tool-call-parser`."""
