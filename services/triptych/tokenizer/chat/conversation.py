"""A conversation with its texts escaped, and the rewrites that fit it to a limited chat template."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.json_text import read_json_object
from triptych.core.prompt import Modality
from triptych.models.processing import ProcessorOptions
from triptych.tokenizer.media.rasters import Raster
from triptych.tokenizer.media.sources import MediaSource
from triptych.tokenizer.media.video.files import SampledVideo
from triptych.tokenizer.parsers.arguments import escape_json_text
from triptych.tokenizer.parsers.tool_formats import HERMES, JsonSyntax
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import IMAGE_DETAIL_LOW, Document, Image, ImageDetail, Message

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
"""Maps each role that a request may use to the role that the template is given."""
SCORE_ROLES = ("query", "document")
"""The roles in a reranker's template, which no request may use."""
MODALITY_NOUNS = {"image": "pictures", "video": "videos", "audio": "recordings", "file": "files"}
"""What error messages call the attachments of each modality."""


@dataclass(frozen=True)
class MediaPart:
    """A content part that holds an attachment. Those of videos and documents are expanded later."""

    modality: Modality
    param: str
    """The part's path in the request, such as `messages[0].content[1]`, for error messages."""
    source: MediaSource
    attachment: Raster | SampledVideo | None = None
    """What the processor is given of a video or a document: one frame or page, or all the sampled frames."""
    overrides: ProcessorOptions | None = None
    """Any `mm_processor_kwargs` that apply to this part alone, over the request's."""
    is_low_detail: bool = False
    caption: str = ""
    """Text that goes just before the attachment, for a template that would move it elsewhere as a part."""


Part = str | MediaPart


@dataclass(frozen=True)
class ToolCall:
    """A call that an assistant's message made."""

    id: str
    name: str
    arguments: dict[str, Any] | str
    """The parsed arguments, or their text if that is not a JSON object, as when the call was cut short."""


@dataclass(frozen=True)
class ChatMessage:
    """One message of a conversation, in which every text from the user has been escaped."""

    role: str
    parts: tuple[Part, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    reasoning: str = ""


Conversation = Sequence[ChatMessage]


def parse_messages(
    messages: Sequence[Message], vocabulary: Vocabulary, max_json_depth: int, paths: Sequence[str] = ()
) -> Conversation:
    """Converts messages, escaping the special tokens in their texts. `paths` are theirs in the request."""
    paths = paths or [f"messages[{index}]" for index in range(len(messages))]
    return [
        _parse_message(message, path, vocabulary, max_json_depth)
        for message, path in zip(messages, paths, strict=True)
    ]


def _parse_message(message: Message, path: str, vocabulary: Vocabulary, max_json_depth: int) -> ChatMessage:
    if message.tool_calls and message.role != "assistant":
        raise invalid(f"{path}.tool_calls", "only an assistant's turn may have them")
    if message.reasoning and message.role != "assistant":
        raise invalid(f"{path}.reasoning", "only an assistant's turn may have it")
    parts: list[Part] = []
    for index, part in enumerate(message.content):
        kind = part.WhichOneof("part")
        if kind is None or kind == "text":
            parts.append(vocabulary.escape(part.text))
        else:
            param = f"{path}.content[{index}]"
            source = getattr(part, kind)
            # Each media field of ContentPart is named after its modality. A document's pages are images.
            modality = "image" if kind == "file" else kind
            parts.append(MediaPart(modality, param, source, is_low_detail=is_low_detail(source, param)))
    tool_calls = []
    for call in message.tool_calls:
        arguments = _parse_arguments(call.arguments, max_json_depth)
        tool_call = ToolCall(
            id=vocabulary.escape(call.id),
            name=vocabulary.escape(call.name),
            arguments=vocabulary.escape_json(arguments),
        )
        tool_calls.append(tool_call)
    return ChatMessage(
        role=message.role if message.role in SCORE_ROLES else ROLES[message.role],
        parts=tuple(parts),
        tool_calls=tuple(tool_calls),
        tool_call_id=vocabulary.escape(message.tool_call_id),
        name=vocabulary.escape(message.name),
        reasoning=vocabulary.escape(message.reasoning),
    )


def is_low_detail(source: MediaSource, param: str) -> bool:
    """Returns whether an attachment asks for its smallest encoding, which only images and pages can do."""
    if not isinstance(source, Image | Document):
        return False
    if source.detail not in ImageDetail.values():
        raise invalid(param, f"the detail {source.detail} is unknown")
    return source.detail == IMAGE_DETAIL_LOW


def _parse_arguments(text: str, max_json_depth: int) -> dict[str, Any] | str:
    """Returns a call's arguments as an object, or else as text. A model wrote them, so none are refused."""
    if text == "null":
        return {}
    try:
        return read_json_object(text, "arguments", max_json_depth)
    except InvalidRequest:
        return text


def media_parts(conversation: Conversation) -> list[MediaPart]:
    """Returns the conversation's attachments in order."""
    return [part for message in conversation for part in message.parts if isinstance(part, MediaPart)]


def describe_tools_in_system_message(
    conversation: Conversation, tools: Sequence[dict[str, Any]]
) -> Conversation:
    """Lists the tools and the Hermes call format in the system message, for a template that ignores tools."""
    example = ToolCall(id="", name="its name", arguments={"an argument": "its value"})
    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To call one, write:",
        _format_tool_calls([example], HERMES.json_syntax),
    ]
    description = ChatMessage("system", ("\n".join(lines),))
    first, *rest = conversation
    if first.role == "system":
        return [_join_messages([first, description]), *rest]
    return [description, *conversation]


def inline_tool_calls(conversation: Conversation, syntax: JsonSyntax) -> Conversation:
    """Rewrites tool calls as the assistant's text."""
    return [_append_tool_calls_as_text(message, syntax) for message in conversation]


def inline_tool_results(conversation: Conversation) -> Conversation:
    """Rewrites each run of tool results as one user message."""
    rewritten = []
    for is_tool_role, messages in itertools.groupby(conversation, lambda message: message.role == "tool"):
        if is_tool_role:
            results = [_tool_result_as_user_message(message) for message in messages]
            rewritten.append(_join_messages(results, separator="\n"))
        else:
            rewritten.extend(messages)
    return rewritten


def shorten_tool_call_ids(conversation: Conversation) -> Conversation:
    """Gives each call and its result an id of nine letters and digits, as Mistral's templates demand."""

    def shorten(call_id: str) -> str:
        is_short = re.fullmatch("[A-Za-z0-9]{9}", call_id)
        return call_id if is_short else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    return [
        replace(
            message,
            tool_calls=tuple(replace(call, id=shorten(call.id)) for call in message.tool_calls),
            tool_call_id=shorten(message.tool_call_id) if message.role == "tool" else "",
        )
        for message in conversation
    ]


def merge_text_parts(conversation: Conversation) -> Conversation:
    """Joins the adjacent text parts of each message with newlines."""
    return [replace(message, parts=join_texts(message.parts, separator="\n")) for message in conversation]


def merge_system_messages(conversation: Conversation) -> Conversation:
    """Joins all system messages into one, which comes first."""
    system_messages = [message for message in conversation if message.role == "system"]
    if not system_messages:
        return conversation
    others = [message for message in conversation if message.role != "system"]
    return [_join_messages(system_messages), *others]


def alternate_roles(conversation: Conversation) -> Conversation:
    """Gives system messages to the user, and joins adjacent messages of one role, except for tool results."""
    without_system = [
        replace(message, role="user") if message.role == "system" else message for message in conversation
    ]
    rewritten: list[ChatMessage] = []
    for role, messages in itertools.groupby(without_system, lambda message: message.role):
        if role == "tool":
            rewritten.extend(messages)
        else:
            rewritten.append(_join_messages(list(messages)))
    return rewritten


def flatten_to_user_message(conversation: Conversation) -> Conversation:
    """Rewrites the whole conversation as one user message, in which each text is labeled with its role."""
    labeled = []
    for message in conversation:
        label = f"{message.role.capitalize()}: "
        labeled.append(ChatMessage("user", join_texts((label, *message.parts))))
    return [_join_messages(labeled)]


def _tool_result_as_user_message(message: ChatMessage) -> ChatMessage:
    return ChatMessage("user", join_texts(("<tool_response>\n", *message.parts, "\n</tool_response>")))


def _append_tool_calls_as_text(message: ChatMessage, syntax: JsonSyntax) -> ChatMessage:
    if not message.tool_calls:
        return message
    calls_as_message = ChatMessage(message.role, (_format_tool_calls(message.tool_calls, syntax),))
    return replace(_join_messages([message, calls_as_message], separator="\n"), tool_calls=())


def _format_tool_calls(calls: Sequence[ToolCall], syntax: JsonSyntax) -> str:
    def to_text(arguments: dict[str, Any] | str) -> str:
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

    return syntax.write((escape_json_text(call.name), to_text(call.arguments)) for call in calls)


def _join_messages(messages: Conversation, separator: str = "\n\n") -> ChatMessage:
    """Returns the first message with the tool calls of all, and their texts joined by `separator`."""
    parts: list[Part] = []
    tool_calls: list[ToolCall] = []
    for message in messages:
        tool_calls.extend(message.tool_calls)
        if not any(message.parts):
            continue
        if parts:
            parts.append(separator)
        parts.extend(join_texts(message.parts, separator="\n"))
    reasoning = separator.join(message.reasoning for message in messages if message.reasoning)
    return replace(messages[0], parts=join_texts(parts), tool_calls=tuple(tool_calls), reasoning=reasoning)


def join_texts(parts: Sequence[Part], separator: str = "") -> tuple[Part, ...]:
    """Joins each run of adjacent texts into one, and leaves attachments where they are."""
    joined: list[Part] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            joined.append(separator.join(map(str, run)))
        else:
            joined.extend(run)
    return tuple(joined)
