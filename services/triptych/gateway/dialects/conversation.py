"""Builds gRPC messages from a dialect's own arrangement of a conversation, and keeps each part's origin."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from pydantic import BeforeValidator

from triptych.core.errors import invalid
from triptych.v1.content_pb2 import ContentPart, Message, ToolCall


class ConversationWriter:
    """Appends to a request's messages. Each `path` is a place in the HTTP request, such as `input[2]`."""

    def __init__(self, messages: RepeatedCompositeFieldContainer[Message]) -> None:
        self._messages = messages
        self.param_names: dict[str, str] = {}
        """Maps a gRPC path to the HTTP one that an error should name."""

    def start(self, role: str, path: str, tool_call_id: str = "") -> None:
        """Begins a message."""
        name = f"messages[{len(self._messages)}]"
        self.param_names |= dict.fromkeys((name, f"{name}.content", f"{name}.role"), path)
        self._messages.add(role=role, tool_call_id=tool_call_id)

    def continue_or_start(self, role: str, path: str) -> None:
        """Begins a message, unless the last has this role. A dialect may split a turn into items."""
        if not self._messages or self._messages[-1].role != role:
            self.start(role, path)

    def add_part(self, path: str) -> ContentPart:
        """Returns a new part of the last message, to be filled in place so that media is not copied."""
        content = self._messages[-1].content
        self.param_names[f"messages[{len(self._messages) - 1}].content[{len(content)}]"] = path
        return content.add()

    def add_reasoning(self, text: str) -> None:
        message = self._messages[-1]
        message.reasoning = "\n\n".join(filter(None, (message.reasoning, text)))

    def add_tool_call(self, call_id: str, name: str, arguments: str) -> None:
        self._messages[-1].tool_calls.append(ToolCall(id=call_id, name=name, arguments=arguments))


def require(value: Any, path: str) -> Any:
    """Returns a field that an object of some type must have, or refuses the request."""
    if value is None:
        raise invalid(path, "it is required")
    return value


def check_type(kind: str, supported: Iterable[str], path: str, advice: str = "") -> None:
    """Refuses an object, at `path` with a trailing dot, whose `type` is not supported."""
    if kind not in supported:
        problem = f"the type {kind[:40]!r} is not supported, only {', '.join(supported)}"
        raise invalid(path.removesuffix("."), f"{problem}; {advice}" if advice else problem)


def text_as_list(part_type: str, input_type: Any) -> BeforeValidator:
    """Returns a validator that turns a string into a list of one text part."""

    def wrap(content: Any) -> Any:
        return [{"type": part_type, "text": content}] if isinstance(content, str) else content

    return BeforeValidator(wrap, json_schema_input_type=input_type)
