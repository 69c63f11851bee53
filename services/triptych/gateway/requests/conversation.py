"""A conversation with its tools and template options, as chat and /tokenize both take it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from triptych.core.errors import invalid
from triptych.gateway.requests.messages import Message
from triptych.gateway.requests.parameters import Items, JsonObject, Parameters, Text, as_json
from triptych.v1 import content_pb2
from triptych.v1.content_pb2 import (
    TOOL_CHOICE_NONE,
    TOOL_CHOICE_REQUIRED,
    TOOL_CHOICE_UNSPECIFIED,
    ChatOptions,
)

_CHOICES = {
    "auto": TOOL_CHOICE_UNSPECIFIED,
    "none": TOOL_CHOICE_NONE,
    "required": TOOL_CHOICE_REQUIRED,
    "function": TOOL_CHOICE_REQUIRED,
}


class Function(Parameters):
    name: Text
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Parameters):
    without_effect = ("cache_control",)

    type: Literal["function"] = "function"
    function: Function

    def to_proto(self) -> content_pb2.Tool:
        function = self.function
        return content_pb2.Tool(
            name=function.name,
            description=function.description or "",
            parameters=as_json(function.parameters),
            strict=bool(function.strict),
        )


class FunctionName(Parameters):
    name: Text


class ToolChoice(Parameters):
    type: Literal["none", "auto", "required", "function"] = "function"
    function: FunctionName | None = None


def _as_object(choice: Any) -> Any:
    if isinstance(choice, str) and choice not in ("none", "auto", "required"):
        raise ValueError("give 'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}")
    return {"type": choice} if isinstance(choice, str) else choice


class Conversation(Parameters):
    tools: Items[Tool] | None = None
    tool_choice: Annotated[
        ToolChoice | None,
        BeforeValidator(_as_object, Literal["none", "auto", "required"] | ToolChoice | None),
    ] = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    mm_processor_kwargs: JsonObject | None = None

    def conversation_fields(self, messages: Sequence[Message]) -> dict[str, Any]:
        choice = self.tool_choice or ToolChoice(type="auto")
        if (choice.type == "function") != bool(choice.function and choice.function.name):
            raise invalid("tool_choice", "a choice of the type function, and no other, names a function")
        options = ChatOptions(
            tools=[tool.to_proto() for tool in self.tools or ()],
            tool_choice=_CHOICES["auto" if choice.type == "none" and not self.tools else choice.type],
            tool_name=choice.function.name if choice.function else "",
            parallel_tool_calls=self.parallel_tool_calls if self.tools else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
            chat_template_kwargs=as_json(self.chat_template_kwargs or None),
            mm_processor_kwargs=as_json(self.mm_processor_kwargs or None),
        )
        return {"messages": [message.to_proto() for message in messages], "chat": options}
