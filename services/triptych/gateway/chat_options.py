"""The options of the chat template and the processors, and the tools, as all dialects translate them."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from triptych.gateway.protocol import JsonField, OpenAIBaseModel, Text, to_json_text
from triptych.v1 import content_pb2
from triptych.v1.content_pb2 import ChatOptions, Tool

Effort = Annotated[Text, Field(max_length=32)]
"""How much a model should think, such as "none", "low" or "high". Its chat template gives that a meaning."""
ToolChoiceType = Literal["none", "auto", "required"]

_TOOL_CHOICES = {
    "auto": content_pb2.TOOL_CHOICE_UNSPECIFIED,
    "none": content_pb2.TOOL_CHOICE_NONE,
    "required": content_pb2.TOOL_CHOICE_REQUIRED,
}


class PromptOptions(OpenAIBaseModel):
    """The parameters that shape a conversation's prompt."""

    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: JsonField | None = None
    mm_processor_kwargs: JsonField | None = None
    media_io_kwargs: JsonField | None = None

    def new_chat_options(self, *, effort: str | None = None, thinks: bool | None = None) -> ChatOptions:
        """Builds gRPC options without tools. The arguments are a dialect's own spellings."""
        effort = effort or self.reasoning_effort
        switches = (thinks, self.enable_thinking, effort != "none" if effort else None)
        variables: dict[str, Any] = {
            "enable_thinking": next((switch for switch in switches if switch is not None), None),
            "reasoning_effort": effort,
        }
        template_kwargs = {name: value for name, value in variables.items() if value is not None}
        template_kwargs |= self.chat_template_kwargs or {}
        return ChatOptions(
            chat_template_kwargs=to_json_text(template_kwargs or None),
            mm_processor_kwargs=to_json_text(self.mm_processor_kwargs or None),
            media_io_kwargs=to_json_text(self.media_io_kwargs or None),
        )


def new_tool(name: str | None, description: str | None, parameters: Any, strict: bool | None) -> Tool:
    return Tool(
        name=name or "",
        description=description or "",
        parameters=to_json_text(parameters),
        strict=bool(strict),
    )


def write_tools(
    chat: ChatOptions, tools: Iterable[Tool], choice: ToolChoiceType, name: str, allows_parallel: bool | None
) -> None:
    """Adds tools to `chat`. `name` is that of a forced tool. Without tools, restrictions are dropped."""
    chat.tools.extend(tools)
    chat.tool_name = name
    if chat.tools or choice != "none":
        chat.tool_choice = _TOOL_CHOICES[choice]
    if chat.tools and allows_parallel is not None:
        chat.parallel_tool_calls = allows_parallel
