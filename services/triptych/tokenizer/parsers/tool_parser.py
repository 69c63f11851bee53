"""Extracts tool calls from streamed text."""

import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from triptych.tokenizer.parsers.arguments import ArgumentsParser, JsonArguments
from triptych.tokenizer.parsers.markers import split_at_marker
from triptych.tokenizer.parsers.tool_formats import HERMES, ToolCallFormat
from triptych.v1.inference_pb2 import ToolCallDelta


@dataclass(frozen=True)
class ToolCallRules:
    """The form that tool calls take in one request's output."""

    format: ToolCallFormat = HERMES
    uses_tags: bool = True
    """Whether calls are wrapped in the format's tags. If not, the output is their JSON, one to a line."""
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
        self._state_between_calls = self._parse_content if rules.uses_tags else self._parse_header
        self._state: Callable[[], bool] = self._state_between_calls
        self._buffer = ""
        # The start tag and the whitespace before it, which become content again if no call follows.
        self._call_prefix = ""
        # What the next `push` returns.
        self._content = ""
        self._deltas: list[ToolCallDelta] = []
        self._arguments_parser: ArgumentsParser | None = None

    def push(self, text: str, is_last: bool = False) -> tuple[str, list[ToolCallDelta]]:
        """Adds text, and returns the content and the deltas that no later text can change."""
        self._buffer += text
        while not self.is_done and self._state():
            pass
        if is_last and not self.is_done:
            if self._state == self._parse_header:
                self._add_whole_call(self._buffer, end_tag="")
            elif self._state == self._parse_content and (self._buffer.strip() or not self.num_calls):
                self._content += self._buffer
        content = "" if self._rules.is_required else self._content
        deltas = self._deltas
        self._content = ""
        self._deltas = []
        return content, deltas

    def _parse_content(self) -> bool:
        """Consumes plain text up to the next start tag."""
        before, tag, after = split_at_marker(self._buffer, [self._rules.format.start])
        # Whitespace before a call is not part of the content.
        content = before.rstrip()
        self._content += content
        if not tag:
            self._buffer = self._buffer[len(content) :]
            return False
        self._call_prefix = before[len(content) :] + tag
        self._buffer = after
        self._state = self._parse_header
        self.has_started = True
        return True

    def _parse_header(self) -> bool:
        """Consumes a call up to its arguments, or all of a call that does not begin in the usual way."""
        rules = self._rules
        for parser_class in (rules.format.arguments_parser, JsonArguments):
            if header := parser_class.header.match(self._buffer):
                name = header[1]
                self._start_call(name)
                self._arguments_parser = parser_class(rules.parameters.get(name, {}), rules.format.end)
                self._buffer = self._buffer[header.end() :]
                self._state = self._parse_arguments
                return True
        body, tag, after = self._buffer.partition(rules.format.end)
        if not tag:
            return False
        self._add_whole_call(body, end_tag=tag)
        self._buffer = after
        self._state = self._parse_content
        return True

    def _parse_arguments(self) -> bool:
        """Streams a call's arguments out until they end."""
        assert self._arguments_parser
        arguments, self._buffer = self._arguments_parser.consume(self._buffer)
        self._add_arguments(arguments)
        if not self._arguments_parser.is_complete:
            return False
        self._state = self._parse_call_end
        self.is_done = not self._rules.allows_parallel
        return True

    def _parse_call_end(self) -> bool:
        """Discards what follows a call's arguments, up to the call's end."""
        _, end, after = self._buffer.partition(self._rules.format.end if self._rules.uses_tags else "}")
        if not end:
            return False
        self._buffer = after
        self._state = self._state_between_calls
        return True

    def _add_whole_call(self, body: str, end_tag: str) -> None:
        """Emits a call whose keys are reordered or that has no arguments. Anything else becomes content."""
        try:
            call = json.loads(body)
            name = call["name"]
            arguments = call.get("arguments", call.get("parameters")) or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            # Raises if the name is not a string, or if either holds a lone surrogate, which protobuf refuses.
            (name + arguments).encode()
        except (ValueError, LookupError, TypeError, RecursionError):
            self._content += self._call_prefix + body + end_tag
            return
        self._start_call(name)
        self._add_arguments(arguments)
        self.is_done = not self._rules.allows_parallel

    def _start_call(self, name: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        self._deltas.append(ToolCallDelta(index=self.num_calls, id=call_id, name=name))
        self.num_calls += 1

    def _add_arguments(self, arguments: str) -> None:
        if arguments:
            self._deltas.append(ToolCallDelta(index=self.num_calls - 1, arguments=arguments))
