"""The body of POST /v1/responses, and its translation to a `GenerateRequest`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from triptych.core.errors import invalid
from triptych.core.limits import MAX_MESSAGE_PARTS, MAX_TOOLS
from triptych.gateway.chat_options import Effort, new_tool, write_tools
from triptych.gateway.content_parts import Detail, to_image_detail
from triptych.gateway.dialects.conversation import ConversationWriter, check_type, require, text_as_list
from triptych.gateway.dialects.options import DialectRequest
from triptych.gateway.protocol import (
    FailFastList,
    JsonField,
    MediaText,
    OpenAIBaseModel,
    Text,
    TokenLimit,
    at_most,
    check_num_parts,
    to_json_text,
)
from triptych.v1 import content_pb2
from triptych.v1.content_pb2 import ContentPart, Tool
from triptych.v1.inference_pb2 import GenerateRequest, StructuredOutput

_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text")
_ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")
_SEND_HISTORY = "nothing is stored here, so send the earlier input and output items in input"
_STATEFUL_PARAMS = {
    "previous_response_id": _SEND_HISTORY,
    "conversation": _SEND_HISTORY,
    "prompt": "no prompts are stored here, so send the text in instructions",
    "background": "no response is stored to be fetched later, so leave it out and use stream",
}


class ResponsePart(OpenAIBaseModel):
    """One part of an item: text, an `input_image` or an `input_file`."""

    ignored_params = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")

    type: str
    text: Text | None = None
    refusal: Text | None = None
    image_url: MediaText | None = None
    file_data: MediaText | None = None
    file_url: MediaText | None = None
    file_id: Text | None = None
    filename: Text | None = None
    detail: Detail | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        check_type(self.type, (*_TEXT_TYPES, "refusal", "input_image", "input_file"), path)
        if self.file_id:
            raise invalid(
                f"{path}file_id", "no files are stored here, so send image_url, file_data or file_url"
            )
        super().refuse_unsupported(path)

    def write_to(self, part: ContentPart, path: str) -> None:
        detail = to_image_detail(self.detail)
        if self.type == "input_image":
            part.image.url = require(self.image_url, f"{path}.image_url")
            part.image.detail = detail
        elif self.type == "input_file":
            part.file.url = require(self.file_data or self.file_url, f"{path}.file_data")
            part.file.filename = self.filename or ""
            part.file.detail = detail
        elif self.type == "refusal":
            part.text = require(self.refusal, f"{path}.refusal")
        else:
            part.text = require(self.text, f"{path}.text")


_Parts = Annotated[
    FailFastList[ResponsePart] | None, text_as_list("input_text", str | list[ResponsePart] | None)
]


class ResponseItem(OpenAIBaseModel):
    """One item of `input`: a message, a function call, its output, or reasoning."""

    ignored_params = ("caller", "encrypted_content", "id", "parsed_arguments", "phase", "status")

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: _Parts = None
    summary: _Parts = None
    call_id: Text | None = None
    name: Text | None = None
    arguments: Text | None = None
    output: _Parts = None

    def refuse_unsupported(self, path: str = "") -> None:
        check_type(self.type, _ITEM_TYPES, path, _SEND_HISTORY if self.type == "item_reference" else "")
        super().refuse_unsupported(path)

    def write_to(self, writer: ConversationWriter, path: str) -> None:
        """Adds the item. An assistant's adjacent reasoning, text and calls become one message."""
        if self.type == "function_call_output":
            writer.start("tool", path, require(self.call_id, f"{path}.call_id"))
            _write_parts(writer, require(self.output, f"{path}.output"), f"{path}.output")
            return
        role = require(self.role, f"{path}.role") if self.type == "message" else "assistant"
        if role == "assistant":
            writer.continue_or_start(role, path)
        else:
            writer.start(role, path)
        if self.type == "function_call":
            call_id = require(self.call_id, f"{path}.call_id")
            writer.add_tool_call(call_id, require(self.name, f"{path}.name"), self.arguments or "{}")
        elif self.type == "reasoning":
            writer.add_reasoning("\n\n".join(part.text or "" for part in self.content or self.summary or ()))
        else:
            _write_parts(writer, require(self.content, f"{path}.content"), f"{path}.content")


def _write_parts(writer: ConversationWriter, parts: list[ResponsePart], path: str) -> None:
    for index, part in enumerate(parts):
        part.write_to(writer.add_part(f"{path}[{index}]"), f"{path}[{index}]")


class ResponseTool(OpenAIBaseModel):
    """A function that the model may call."""

    ignored_params = ("allowed_callers", "defer_loading", "output_schema")

    type: str
    name: Text | None = None
    description: Text | None = None
    parameters: JsonField | None = None
    strict: bool | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        check_type(self.type, ("function",), path, "offer it as a function, and run it in the client")
        require(self.name, f"{path}name")
        super().refuse_unsupported(path)

    def to_proto(self) -> Tool:
        return new_tool(self.name, self.description, self.parameters, self.strict)


class ResponseToolChoice(OpenAIBaseModel):
    """Whether the model may, must or must not call a tool, or the one function that it must call."""

    type: Literal["none", "auto", "required", "function"]
    name: Text | None = None


class TextFormat(OpenAIBaseModel):
    """The form of the answer: free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: Text | None = None
    description: Text | None = None
    json_schema: JsonField | None = Field(None, alias="schema")
    strict: bool | None = None

    def to_proto(self) -> StructuredOutput | None:
        if self.type == "text":
            return None
        schema = {"type": "object"} if self.type == "json_object" else self.json_schema
        return StructuredOutput(
            json_schema=to_json_text(require(schema, "text.format.schema")), strict=bool(self.strict)
        )


class TextOptions(OpenAIBaseModel):
    """Options for the answer's text."""

    ignored_params = ("verbosity",)

    format: TextFormat | None = None


class ReasoningOptions(OpenAIBaseModel):
    """How much the model thinks. An `effort` of "none" turns thinking off, where the template can."""

    ignored_params = ("context", "generate_summary", "summary")

    effort: Effort | None = None


def _wrap_input(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else check_num_parts(value)


def _wrap_tool_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class ResponsesRequest(DialectRequest):
    """The body of /v1/responses."""

    ignored_params = (
        "client_metadata",
        "max_tool_calls",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "stream_options",
        "user",
    )
    noop_values: ClassVar = DialectRequest.noop_values | {
        "background": (False,),
        "max_tokens": (),
        "previous_input_messages": (),
        "truncation": ("disabled",),
    }

    input: Annotated[
        FailFastList[ResponseItem],
        BeforeValidator(_wrap_input, json_schema_input_type=str | list[ResponseItem]),
        at_most(MAX_MESSAGE_PARTS),
    ]
    instructions: Text | None = None
    include: Annotated[FailFastList[Text], at_most(32)] | None = None
    max_output_tokens: TokenLimit | None = None
    tools: Annotated[FailFastList[ResponseTool], at_most(MAX_TOOLS)] | None = None
    tool_choice: Annotated[
        ResponseToolChoice | None,
        BeforeValidator(
            _wrap_tool_choice,
            json_schema_input_type=Literal["none", "auto", "required"] | ResponseToolChoice | None,
        ),
    ] = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        for name, advice in _STATEFUL_PARAMS.items():
            if (self.model_extra or {}).get(name):
                raise invalid(name, advice)
        if "message.output_text.logprobs" in (self.include or ()):
            raise invalid("include", "log-probabilities are given only by /v1/chat/completions")
        super().refuse_unsupported(path)

    def to_proto(self) -> tuple[GenerateRequest, dict[str, str]]:
        """Returns the gRPC request, and the parameters that its fields' errors should name."""
        self.refuse_unsupported()
        chat = self.new_chat_options(effort=self.reasoning.effort if self.reasoning else None)
        request = self.new_request(chat, max_tokens=self.max_output_tokens)
        if output := self.text and self.text.format and self.text.format.to_proto():
            request.structured_output.CopyFrom(output)
        self._write_tools(request.chat)

        writer = ConversationWriter(request.messages)
        if self.instructions:
            writer.start("system", "instructions")
            writer.add_part("instructions").text = self.instructions
        for index, item in enumerate(self.input):
            item.write_to(writer, f"input[{index}]")
        names = {"messages": "input", "max_tokens": "max_output_tokens", "structured_output": "text.format"}
        return request, writer.param_names | self.param_names() | names

    def _write_tools(self, chat: content_pb2.ChatOptions) -> None:
        choice = self.tool_choice or ResponseToolChoice(type="auto")
        name = require(choice.name or None, "tool_choice.name") if choice.type == "function" else ""
        tools = (tool.to_proto() for tool in self.tools or ())
        choice_type = "required" if choice.type == "function" else choice.type
        write_tools(chat, tools, choice_type, name, self.parallel_tool_calls)
