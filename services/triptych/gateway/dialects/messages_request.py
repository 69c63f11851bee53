"""The body of POST /v1/messages, and its translation to a `GenerateRequest`."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from triptych.core.errors import invalid
from triptych.core.limits import MAX_MESSAGE_PARTS, MAX_MESSAGES, MAX_TOOLS
from triptych.gateway.chat_options import Effort, ToolChoiceType, new_tool, write_tools
from triptych.gateway.dialects.conversation import ConversationWriter, check_type, require, text_as_list
from triptych.gateway.dialects.options import DialectRequest
from triptych.gateway.protocol import (
    FailFastList,
    Int32,
    JsonField,
    MediaText,
    OpenAIBaseModel,
    Text,
    TokenLimit,
    at_most,
    check_num_parts,
    to_json_text,
)
from triptych.v1.content_pb2 import ChatOptions, Tool
from triptych.v1.inference_pb2 import GenerateRequest

_CONTENT_TYPES = ("text", "image", "document")
_TYPES_BY_ROLE = {
    "user": (*_CONTENT_TYPES, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text",),
}
_TOOL_CHOICES: dict[str, ToolChoiceType] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class BlockSource(OpenAIBaseModel):
    """Where a picture or a document comes from: base64, a URL or, for a document, plain text."""

    ignored_params = ("media_type",)

    type: str
    data: MediaText | None = None
    url: MediaText | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        check_type(self.type, ("base64", "url", "text"), path)
        super().refuse_unsupported(path)

    def as_url(self, path: str) -> str:
        if self.type == "url":
            return str(require(self.url, f"{path}.url"))
        return f"data:;base64,{require(self.data, f'{path}.data')}"


class ContentBlock(OpenAIBaseModel):
    """Text, a picture or a document."""

    ignored_params: ClassVar[tuple[str, ...]] = ("cache_control", "citations", "parsed_output")

    type: str
    text: Text | None = None
    source: BlockSource | None = None
    title: Text | None = None
    context: Text | None = None

    def write_to(self, writer: ConversationWriter, path: str) -> None:
        if self.type == "text":
            writer.add_part(path).text = require(self.text, f"{path}.text")
            return
        source = require(self.source, f"{path}.source")
        if self.context:
            writer.add_part(path).text = f"{self.context}\n"
        part = writer.add_part(path)
        if self.type == "image":
            part.image.url = source.as_url(f"{path}.source")
        elif source.type == "text":
            heading = f"Document: {self.title}" if self.title else "Document:"
            part.text = f"{heading}\n\n{require(source.data, f'{path}.source.data')}\n\n"
        else:
            part.file.url = source.as_url(f"{path}.source")
            part.file.filename = self.title or ""


_ContentBlocks = Annotated[
    FailFastList[ContentBlock] | None, text_as_list("text", str | list[ContentBlock] | None)
]


class MessageBlock(ContentBlock):
    """One block of a message: content, thinking, a call of a tool, or its result."""

    # A redacted block's `data` and a `signature` mean something only to the server that wrote them.
    ignored_params = (*ContentBlock.ignored_params, "caller", "data", "signature")

    thinking: Text | None = None
    id: Text | None = None
    name: Text | None = None
    input: JsonField | None = None
    tool_use_id: Text | None = None
    content: _ContentBlocks = None
    is_error: bool | None = None

    def write_to(self, writer: ConversationWriter, path: str) -> None:
        if self.type in _CONTENT_TYPES:
            super().write_to(writer, path)
        elif self.type == "tool_use":
            name = require(self.name, f"{path}.name")
            writer.add_tool_call(require(self.id, f"{path}.id"), name, to_json_text(self.input or {}))
        elif self.type == "tool_result":
            writer.start("tool", path, require(self.tool_use_id, f"{path}.tool_use_id"))
            if self.is_error:
                writer.add_part(path).text = "The call failed:\n"
            for index, block in enumerate(self.content or ()):
                block.write_to(writer, f"{path}.content[{index}]")
        else:
            writer.add_reasoning(self.thinking or "")


class Turn(OpenAIBaseModel):
    """One message of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[FailFastList[MessageBlock], text_as_list("text", str | list[MessageBlock])]

    def refuse_unsupported(self, path: str = "") -> None:
        if not self.content and self.role != "assistant":
            raise invalid(f"{path}content", "it must have at least one block")
        for index, block in enumerate(self.content):
            check_type(block.type, _TYPES_BY_ROLE[self.role], f"{path}content[{index}]")
            for inner_index, inner in enumerate(block.content or ()):
                check_type(inner.type, _CONTENT_TYPES, f"{path}content[{index}].content[{inner_index}]")
        super().refuse_unsupported(path)

    def write_to(self, writer: ConversationWriter, path: str) -> None:
        """Adds the blocks. Adjacent messages of one role join, and each tool result stands alone."""
        for index, block in enumerate(self.content):
            if block.type != "tool_result":
                writer.continue_or_start(self.role, path)
            block.write_to(writer, f"{path}.content[{index}]")


class MessagesTool(OpenAIBaseModel):
    """A tool that the client runs."""

    ignored_params = (
        "allowed_callers",
        "cache_control",
        "defer_loading",
        "eager_input_streaming",
        "input_examples",
    )

    type: str | None = None
    name: Text | None = None
    description: Text | None = None
    input_schema: JsonField | None = None
    strict: bool | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        check_type(
            self.type or "custom", ("custom",), path, "give it an input_schema, and run it in the client"
        )
        require(self.name, f"{path}name")
        super().refuse_unsupported(path)

    def to_proto(self) -> Tool:
        return new_tool(self.name, self.description, self.input_schema, self.strict)


class MessagesToolChoice(OpenAIBaseModel):
    """Whether the model may, must or must not call a tool, or the one tool that it must call."""

    type: Literal["auto", "any", "tool", "none"]
    name: Text | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(OpenAIBaseModel):
    """Turns thinking on or off, where the chat template can. `budget_tokens` is the most that it may take."""

    ignored_params = ("display",)

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Int32 | None = None


class OutputFormat(OpenAIBaseModel):
    """A JSON Schema that the answer fits."""

    type: Literal["json_schema"]
    json_schema: JsonField = Field(alias="schema")


class OutputConfig(OpenAIBaseModel):
    """The form of the answer, and the `reasoning_effort` that the chat template is given."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(DialectRequest):
    """The body of /v1/messages and of /v1/messages/count_tokens."""

    ignored_params = (
        "cache_control",
        "context_management",
        "inference_geo",
        "metadata",
        "service_tier",
        "speed",
    )
    noop_values: ClassVar = DialectRequest.noop_values | {"container": (), "mcp_servers": ([],)}

    messages: Annotated[FailFastList[Turn], BeforeValidator(check_num_parts), at_most(MAX_MESSAGES)]
    system: Annotated[_ContentBlocks, BeforeValidator(check_num_parts), at_most(MAX_MESSAGE_PARTS)] = None
    max_tokens: TokenLimit | None = None
    stop_sequences: FailFastList[Text] | None = None
    tools: Annotated[FailFastList[MessagesTool], at_most(MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    # The earlier spelling of `output_config.format`.
    output_format: OutputFormat | None = None

    def to_proto(self) -> tuple[GenerateRequest, dict[str, str]]:
        """Returns the gRPC request, and the parameters that its fields' errors should name."""
        self.refuse_unsupported()
        config = self.output_config or OutputConfig()
        chat = self.new_chat_options(
            effort=config.effort, thinks=self.thinking.type != "disabled" if self.thinking else None
        )
        budget = self.thinking.budget_tokens if self.thinking else None
        request = self.new_request(chat, max_tokens=self.max_tokens, thinking_token_budget=budget)
        request.sampling.stop.extend(self.stop_sequences or ())
        if output_format := config.format or self.output_format:
            request.structured_output.json_schema = to_json_text(output_format.json_schema)
        self._write_tools(request.chat)

        writer = ConversationWriter(request.messages)
        for index, block in enumerate(self.system or ()):
            check_type(block.type, ("text",), f"system[{index}]")
            writer.continue_or_start("system", "system")
            block.write_to(writer, f"system[{index}]")
        for index, message in enumerate(self.messages):
            message.write_to(writer, f"messages[{index}]")
        if not self.messages or not request.messages:
            raise invalid("messages", "there must be at least one")
        last = request.messages[-1]
        # A conversation that ends in the assistant's text asks for that text to be continued.
        request.chat.continue_final_message = (
            last.role == "assistant" and bool(last.content) and not last.tool_calls
        )
        names = self.param_names() | {
            "stop": "stop_sequences",
            "structured_output": "output_config.format" if config.format else "output_format",
        }
        if budget is not None:
            names["thinking_token_budget"] = "thinking.budget_tokens"
        return request, writer.param_names | names

    def _write_tools(self, chat: ChatOptions) -> None:
        choice = self.tool_choice or MessagesToolChoice(type="auto")
        name = require(choice.name or None, "tool_choice.name") if choice.type == "tool" else ""
        tools = (tool.to_proto() for tool in self.tools or ())
        allows_parallel = False if choice.disable_parallel_tool_use else None
        write_tools(chat, tools, _TOOL_CHOICES[choice.type], name, allows_parallel)
