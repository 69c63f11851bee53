"""Picks tool calls out of an answer as it comes. They are written as Hermes and Qwen write them:

<tool_call>
{"name": "add", "arguments": {"a": 1, "b": 2}}
</tool_call>
"""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from triptych.v1.inference_pb2 import ToolCallDelta

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')


@dataclass(frozen=True)
class CallRules:
    tagged: bool = True
    """Otherwise the answer is nothing but the calls' JSON, a line each."""
    only_calls: bool = False
    several: bool = True


class CallParser:
    def __init__(self, rules: CallRules) -> None:
        self.calls = 0
        self.done = False
        """The one call that was allowed is complete."""
        self.has_begun = rules.only_calls
        """The plain text before the calls is over."""
        self._rules = rules
        self._unread = self._text = ""
        self._deltas: list[ToolCallDelta] = []
        self._opening = ""
        self._depth, self._in_string, self._escaped = 0, False, False
        self._state: Callable[[], bool] = self._read_text if rules.tagged else self._read_head

    def push(self, text: str, last: bool = False) -> tuple[str, list[ToolCallDelta]]:
        """The plain text and the pieces of calls that are now certain."""
        self._unread += text
        while not self.done and self._state():
            pass
        if last and not self.done:
            if self._state == self._read_head:
                self._read_whole(self._unread, "")
            elif self._state == self._read_text and (self._unread.strip() or not self.calls):
                self._text += self._unread
        text, deltas, self._text, self._deltas = self._text, self._deltas, "", []
        return "" if self._rules.only_calls else text, deltas

    # Each state reads what it can, and says whether it has handed over to another.

    def _read_text(self) -> bool:
        before, tag, after = self._unread.partition(OPEN)
        if not tag:
            begun = next((size for size in range(len(OPEN), 0, -1) if before.endswith(OPEN[:size])), 0)
            before = before[: len(before) - begun]
        # The space before a call is not part of the text.
        certain = before.rstrip()
        self._text += certain
        if not tag:
            self._unread = self._unread[len(certain) :]
            return False
        self._opening, self._unread, self._state = before[len(certain) :] + tag, after, self._read_head
        self.has_begun = True
        return True

    def _read_head(self) -> bool:
        if head := _HEAD.match(self._unread):
            self._begin(head[1])
            self._unread, self._state = self._unread[head.end() :], self._read_arguments
            self._depth, self._in_string = 0, False
            return True
        body, tag, after = self._unread.partition(CLOSE)
        if tag:
            self._read_whole(body, tag)
            self._unread, self._state = after, self._read_text
        return bool(tag)

    def _read_whole(self, body: str, closing: str) -> None:
        """A call with its keys in another order or without arguments, or text that only looked like one."""
        try:
            call = json.loads(body)
            name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            (name + arguments).encode()
        except (ValueError, LookupError, TypeError, RecursionError):
            self._text += self._opening + body + closing
            return
        self._begin(name)
        self._add_arguments(arguments)
        self.done = not self._rules.several

    def _read_arguments(self) -> bool:
        end = self._end_of_arguments()
        self._add_arguments(self._unread[:end])
        if end is None:
            self._unread = ""
            return False
        self._unread, self._state, self.done = self._unread[end:], self._read_tail, not self._rules.several
        return True

    def _end_of_arguments(self) -> int | None:
        for index, character in enumerate(self._unread):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == "<":
                # The closing tag has come before the last brace.
                return index
            else:
                self._in_string = character == '"'
                self._depth += (character in "{[") - (character in "}]")
                if not self._depth:
                    return index + 1
        return None

    def _read_tail(self) -> bool:
        _, end, after = self._unread.partition(CLOSE if self._rules.tagged else "}")
        if end:
            self._unread, self._state = after, self._read_text if self._rules.tagged else self._read_head
        return bool(end)

    def _begin(self, name: str) -> None:
        self._deltas.append(ToolCallDelta(index=self.calls, id=f"call_{secrets.token_hex(12)}", name=name))
        self.calls += 1

    def _add_arguments(self, arguments: str) -> None:
        if arguments:
            self._deltas.append(ToolCallDelta(index=self.calls - 1, arguments=arguments))
