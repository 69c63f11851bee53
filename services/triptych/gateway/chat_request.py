"""The body of /v1/chat/completions, and its translation to a `GenerateRequest`.

An image is passed on as its URL (`Part.write_to`), and the tokenizer fetches and decodes it.
"""

from typing import Annotated, Any, ClassVar, Literal

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from pydantic import BeforeValidator

from triptych.core.errors import invalid
from triptych.core.limits import MAX_MESSAGES, MAX_TOOLS
from triptych.gateway.chat_options import PromptOptions, new_tool, write_tools
from triptych.gateway.content_parts import Part
from triptych.gateway.generation_params import GenerationParams
from triptych.gateway.protocol import (
    FailFastList,
    Int32,
    JsonField,
    OpenAIBaseModel,
    Text,
    at_most,
    check_json_length,
    check_num_parts,
    to_json_text,
)
from triptych.v1 import content_pb2
from triptych.v1.content_pb2 import ChatOptions
from triptych.v1.inference_pb2 import GenerateRequest


def _non_object_to_text(arguments: Any) -> Any:
    """Converts arguments that a client parsed into a list, a number or a boolean back to text."""
    if not isinstance(arguments, list | int | float):
        return arguments
    check_json_length(arguments)
    return to_json_text(arguments)


class FunctionCall(OpenAIBaseModel):
    """The function that a tool call names, and its arguments as text or as a JSON value."""

    ignored_params = ("parsed_arguments",)

    name: Text
    arguments: Annotated[JsonField | Text | None, BeforeValidator(_non_object_to_text)] = None


class ToolCall(OpenAIBaseModel):
    """A tool call that an earlier assistant message made."""

    ignored_params = ("cache_control", "extra_content", "index", "provider_specific_fields")

    id: Text | None = None
    type: Literal["function"] | None = None
    function: FunctionCall

    def to_proto(self) -> content_pb2.ToolCall:
        arguments = self.function.arguments
        if not isinstance(arguments, str):
            arguments = to_json_text(arguments)
        return content_pb2.ToolCall(id=self.id or "", name=self.function.name, arguments=arguments)


def _wrap_text_parts(content: Any) -> Any:
    """Converts content that is a string, or a list with strings in it, to a list of parts."""
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class Message(OpenAIBaseModel):
    """One message of a conversation."""

    # Clients send assistant messages back with every field that a server or an SDK added.
    ignored_params = (
        "annotations",
        "cache_control",
        "extra_content",
        "id",
        "parsed",
        "provider_specific_fields",
        # Signed or structured copies of `reasoning`, which only the server that wrote them can use.
        "reasoning_details",
        "thinking_blocks",
    )
    noop_values: ClassVar = {"audio": (), "function_call": (), "images": ([],), "prefix": (False,)}

    role: Text
    content: Annotated[
        FailFastList[Part] | None,
        BeforeValidator(_wrap_text_parts, json_schema_input_type=str | list[Part] | None),
    ] = None
    refusal: Text | None = None
    # vLLM's name for an assistant's reasoning, and the older one that DeepSeek's API also has.
    reasoning: Text | None = None
    reasoning_content: Text | None = None
    name: Text | None = None
    tool_calls: FailFastList[ToolCall] | None = None
    tool_call_id: Text | None = None

    def add_to(self, messages: RepeatedCompositeFieldContainer[content_pb2.Message]) -> None:
        """Appends the gRPC message to a request's. A refusal becomes a last text part."""
        # It is built in place, since each message that took it as an argument would copy its media.
        message = messages.add(
            role=self.role,
            tool_calls=[call.to_proto() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id or "",
            name=self.name or "",
            reasoning=self.reasoning or self.reasoning_content or "",
        )
        for part in self.content or ():
            part.write_to(message.content.add())
        if self.refusal:
            message.content.add(text=self.refusal)


# Of several `BeforeValidator`s, the last runs first.
Messages = Annotated[FailFastList[Message], BeforeValidator(check_num_parts), at_most(MAX_MESSAGES)]


class Function(OpenAIBaseModel):
    """The definition of a function that the model may call. `parameters` is a JSON Schema."""

    name: Text
    description: Text | None = None
    parameters: JsonField | None = None
    strict: bool | None = None


class Tool(OpenAIBaseModel):
    """A tool that the model may call. Only functions are supported."""

    ignored_params = ("cache_control",)

    type: Literal["function"] = "function"
    function: Function

    def to_proto(self) -> content_pb2.Tool:
        function = self.function
        return new_tool(function.name, function.description, function.parameters, function.strict)


class FunctionName(OpenAIBaseModel):
    """The function that a `tool_choice` forces the model to call."""

    name: Text


class ToolChoice(OpenAIBaseModel):
    """Whether the model may, must or must not call a tool, or the one function that it must call."""

    type: Literal["none", "auto", "required", "function"] = "function"
    function: FunctionName | None = None


def _wrap_tool_choice(tool_choice: Any) -> Any:
    """Converts the string form of `tool_choice` to the object form."""
    if not isinstance(tool_choice, str):
        return tool_choice
    if tool_choice not in ("none", "auto", "required"):
        raise ValueError("give 'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}")
    return {"type": tool_choice}


class ChatParams(PromptOptions):
    """The tools and chat template options that `ChatRequest` and `TokenizeRequest` take with messages."""

    tools: Annotated[FailFastList[Tool], at_most(MAX_TOOLS)] | None = None
    tool_choice: Annotated[
        ToolChoice | None,
        BeforeValidator(
            _wrap_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice | None
        ),
    ] = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def to_chat_options(self) -> ChatOptions:
        """Builds the gRPC `ChatOptions`."""
        choice = self.tool_choice or ToolChoice(type="auto")
        tool_name = choice.function.name if choice.function else ""
        if (choice.type == "function") != bool(tool_name):
            raise invalid("tool_choice", "a choice of the type function, and no other, names a function")
        chat = self.new_chat_options()
        tools = (tool.to_proto() for tool in self.tools or ())
        choice_type = "required" if choice.type == "function" else choice.type
        write_tools(chat, tools, choice_type, tool_name, self.parallel_tool_calls)
        if self.add_generation_prompt is not None:
            chat.add_generation_prompt = self.add_generation_prompt
        chat.continue_final_message = bool(self.continue_final_message)
        return chat


class ChatRequest(GenerationParams, ChatParams):
    """The body of /v1/chat/completions: OpenAI's chat completion request, with vLLM's extra parameters."""

    noop_values: ClassVar = GenerationParams.noop_values | {
        "add_special_tokens": (False,),
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: Messages
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    include_reasoning: bool | None = None

    def param_names(self) -> dict[str, str]:
        names = super().param_names()
        names["logprobs"] = "top_logprobs" if self.top_logprobs else "logprobs"
        return names

    def to_proto(self) -> GenerateRequest:
        """Builds the gRPC request, or raises `InvalidRequest`. The tokenizer checks the values' ranges."""
        self.refuse_unsupported()
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        num_logprobs = (self.top_logprobs or 0) if self.logprobs else None
        request = GenerateRequest(
            model=self.model or "",
            chat=self.to_chat_options(),
            sampling=self.to_sampling_params(logprobs=num_logprobs),
            structured_output=self.to_structured_output(),
            cache_salt=self.cache_salt or "",
        )
        for message in self.messages:
            message.add_to(request.messages)
        return request
