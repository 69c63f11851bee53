"""What a request's choice of tools comes to, for one model."""

from dataclasses import dataclass

from triptych.core.errors import invalid
from triptych.core.settings import Settings
from triptych.tokenizer.chat.call_parser import CallRules
from triptych.tokenizer.chat.template import ChatTemplate
from triptych.v1.content_pb2 import TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED, ChatOptions, Tool, ToolChoice

_INSTEAD = "give 'required', 'none' or a tool's name"


@dataclass(frozen=True)
class ToolUse:
    tools: list[Tool]
    """Those that may be called."""
    rules: CallRules


def tool_use(options: ChatOptions, template: ChatTemplate, settings: Settings) -> ToolUse | None:
    """None if the answer is only text."""
    tools, required = list(options.tools), options.tool_choice == TOOL_CHOICE_REQUIRED
    if options.tool_choice not in ToolChoice.values():
        raise invalid("tool_choice", f"{options.tool_choice} is unknown")
    if len({tool.name for tool in tools}) < len(tools):
        raise invalid("tools", "two have the same name")
    if options.tool_name:
        tools = [tool for tool in tools if tool.name == options.tool_name]
        if not required:
            raise invalid("tool_name", "it goes with TOOL_CHOICE_REQUIRED")
        if not tools:
            raise invalid("tool_choice", f"{options.tool_name[:128]!r} is not among the tools")
    if required and not tools:
        raise invalid("tool_choice", "a call is required, but there are no tools")
    if not tools or options.tool_choice == TOOL_CHOICE_NONE:
        return None
    tagged = template.calls_like_hermes or settings.tool_call_parser == "hermes"
    if not required and not settings.enable_auto_tool_choice:
        raise invalid("tool_choice", f"'auto' is turned off here; {_INSTEAD}")
    if not required and not tagged:
        raise invalid(
            "tool_choice",
            f"'auto' needs a model that writes calls as Hermes and Qwen do; {_INSTEAD}",
        )
    several = options.parallel_tool_calls or not options.HasField("parallel_tool_calls")
    return ToolUse(tools, CallRules(tagged, required, several and not options.tool_name))
