"""Extracts tool calls from streamed text."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import regex

from triptych.tokenizer.parsers.argument_types import TypeCoercer
from triptych.tokenizer.parsers.arguments import ArgumentsParser, JsonArguments
from triptych.tokenizer.parsers.markers import split_at_marker
from triptych.tokenizer.parsers.tool_formats import HERMES, ToolCallFormat
from triptych.v1.inference_pb2 import ToolCallDelta

_LIST_END = re.compile(r"\s*(?:;|,?\s*\])")
_PARTIAL_LIST_END = re.compile(r"\s*,?\s*")


@dataclass(frozen=True)
class ToolCallRules:
    """The form that tool calls take in one request's output."""

    format: ToolCallFormat = HERMES
    is_required: bool = False
    """Whether the output must consist of calls, with no text."""
    allows_parallel: bool = True
    """Whether the output may hold more than one call."""
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The JSON Schema of each tool's arguments, by the tool's name."""


class ToolParser:
    """A state machine that splits one choice's text into content and tool call deltas as it arrives.

    Each `_parse_*` method is a state. It consumes what it can of the buffer, and returns whether it has
    moved to another state.
    """

    def __init__(self, rules: ToolCallRules) -> None:
        self.num_calls = 0
        self.has_started = rules.is_required
        """Whether the content before the first call has ended."""
        self.is_done = False
        """Whether the only call that the rules allow is complete."""
        self._rules = rules
        self._state: Callable[[], bool] = self._parse_content
        self._buffer = ""
        self._is_last = False
        # The text before a call's body, which becomes content again if the body is no call.
        self._call_prefix = ""
        # What the next `push` returns.
        self._content = ""
        self._deltas: list[ToolCallDelta] = []
        self._arguments_parser = ArgumentsParser({}, "")
        self._coercer = TypeCoercer({})

    def push(self, text: str, is_last: bool = False) -> tuple[str, list[ToolCallDelta]]:
        """Adds text, and returns the content and the deltas that no later text can change."""
        self._buffer += text
        self._is_last = is_last
        while not self.is_done and self._state():
            pass
        has_text = self._buffer.strip() or not self.num_calls
        if is_last and not self.is_done and self._state == self._parse_content and has_text:
            self._content += self._buffer
        content = "" if self._rules.is_required else self._content
        deltas = self._deltas
        self._content = ""
        self._deltas = []
        return content, deltas

    def _parse_content(self) -> bool:
        """Consumes plain text up to the next call."""
        raise NotImplementedError

    def _parse_call_end(self) -> bool:
        """Discards what follows a call's arguments, up to the call's end."""
        raise NotImplementedError

    def _parse_arguments(self) -> bool:
        """Streams a call's arguments out until they end."""
        arguments, self._buffer = self._arguments_parser.consume(self._buffer)
        is_complete = self._arguments_parser.is_complete
        self._add_arguments(arguments, is_last=is_complete or self._is_last)
        if is_complete:
            self._state = self._parse_call_end
            self.is_done = not self._rules.allows_parallel
        return is_complete

    def _take_content(self, end: int) -> None:
        """Moves the buffer up to `end` to the content, except for white space that may precede a call."""
        content = self._buffer[:end].rstrip()
        self._content += content
        self._buffer = self._buffer[len(content) :]

    def _is_callable(self, name: str) -> bool:
        """Without a start tag, only an offered tool's name tells a call from text that looks like one."""
        return bool(self._rules.format.start) or name in self._rules.parameters

    def _start_arguments(self, name: str, parser_class: type[ArgumentsParser], start: int) -> None:
        """Emits a call, whose arguments begin at `start` in the buffer."""
        self._start_call(name)
        self._arguments_parser = parser_class(self._rules.parameters.get(name, {}), self._rules.format.end)
        self._buffer = self._buffer[start:]
        self._state = self._parse_arguments

    def _add_whole_call(self, body: str, end_tag: str = "") -> bool:
        """Emits a call whose keys are reordered or that has no arguments. Anything else becomes content."""
        call = _read_call(body)
        if not call or not self._is_callable(call[0]):
            self._content += self._call_prefix + body + end_tag
            return False
        name, arguments = call
        self._start_call(name)
        self._add_arguments(arguments, is_last=True)
        self.is_done = not self._rules.allows_parallel
        return True

    def _start_call(self, name: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        self._deltas.append(ToolCallDelta(index=self.num_calls, id=call_id, name=name))
        self._coercer = TypeCoercer(self._rules.parameters.get(name, {}))
        self.num_calls += 1
        self.has_started = True

    def _add_arguments(self, text: str, is_last: bool) -> None:
        arguments = self._coercer.push(text)
        if is_last:
            arguments += self._coercer.flush()
        if arguments:
            self._deltas.append(ToolCallDelta(index=self.num_calls - 1, arguments=arguments))


class TaggedToolParser(ToolParser):
    """Reads calls that stand between a start tag and an end tag."""

    def _parse_content(self) -> bool:
        before, tag, after = split_at_marker(self._buffer, [self._rules.format.start])
        self._take_content(len(before))
        if not tag:
            return False
        self._call_prefix = self._buffer.removesuffix(after)
        self._buffer = after
        self._state = self._parse_header
        self.has_started = True
        return True

    def _parse_header(self) -> bool:
        """Consumes a call up to its arguments, or all of a call that does not begin in the usual way."""
        call_format = self._rules.format
        for parser_class in (call_format.arguments_parser, JsonArguments):
            if header := parser_class.header.match(self._buffer):
                self._start_arguments(header[1], parser_class, header.end())
                return True
        body, tag, after = self._buffer.partition(call_format.end)
        if not tag and not self._is_last:
            return False
        self._add_whole_call(body, end_tag=tag)
        self._buffer = after
        self._state = self._parse_content
        return True

    def _parse_call_end(self) -> bool:
        _, tag, after = self._buffer.partition(self._rules.format.end)
        if tag:
            self._buffer = after
            self._state = self._parse_content
        return bool(tag)


class PatternToolParser(ToolParser):
    """Reads calls that no tag ends, by their format's patterns. Text that may yet match one is held back."""

    def __init__(self, rules: ToolCallRules) -> None:
        super().__init__(rules)
        self._is_in_object = False
        self._whole_call = ""

    def _parse_content(self) -> bool:
        assert self._rules.format.pattern
        match = self._rules.format.pattern.search(self._buffer, partial=not self._is_last)
        if not match or match.partial:
            self._take_content(match.start() if match else len(self._buffer))
            return False
        if not self._start_match(match):
            self._take_content(match.start() + 1)
        return True

    def _start_match(self, match: "regex.Match[str]") -> bool:
        """Moves on to the call that a pattern has found, unless it names no tool."""
        if match["name"] and not self._is_callable(match["name"]):
            return False
        content = self._buffer[: match.start()].rstrip()
        self._content += content
        self._is_in_object = bool(match["object"])
        if match["arguments"]:
            parser_class = JsonArguments if self._is_in_object else self._rules.format.arguments_parser
            self._start_arguments(match["name"], parser_class, match.start("arguments"))
            return True
        self._call_prefix = self._buffer[len(content) : match.start("object")]
        self._buffer = self._buffer[match.start("object") :]
        self._arguments_parser = JsonArguments({}, "")
        self._whole_call = ""
        self._state = self._parse_whole_call
        return True

    def _parse_whole_call(self) -> bool:
        """Consumes a JSON object that cannot be streamed, since its name may come last."""
        text, self._buffer = self._arguments_parser.consume(self._buffer)
        self._whole_call += text
        if not self._arguments_parser.is_complete and not self._is_last:
            return False
        is_call = self._add_whole_call(self._whole_call)
        self._state = self._parse_separator if is_call else self._parse_content
        return True

    def _parse_call_end(self) -> bool:
        if self._is_in_object:
            _, brace, after = self._buffer.partition("}")
            if not brace:
                return False
            self._buffer = after
        self._state = self._parse_separator
        return True

    def _parse_separator(self) -> bool:
        """Consumes what separates a call from the next, or ends their list."""
        assert self._rules.format.list_pattern
        match = self._rules.format.list_pattern.match(self._buffer, partial=not self._is_last)
        if not self._is_last and ((match and match.partial) or _PARTIAL_LIST_END.fullmatch(self._buffer)):
            return False
        if match and self._start_match(match):
            return True
        if list_end := _LIST_END.match(self._buffer):
            self._buffer = self._buffer[list_end.end() :]
        self._state = self._parse_content
        return True


def make_tool_parser(rules: ToolCallRules) -> ToolParser:
    """Returns a new parser for one choice."""
    return TaggedToolParser(rules) if rules.format.end else PatternToolParser(rules)


def _read_call(body: str) -> tuple[str, str] | None:
    """Returns the name and the arguments' text of a call that is a JSON object, or None if it is not one."""
    try:
        call = json.loads(body)
        name = call["name"]
        arguments = call.get("arguments", call.get("parameters")) or {}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        # Raises if the name is not a string, or if either holds a lone surrogate, which protobuf refuses.
        (name + arguments).encode()
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return name, arguments
