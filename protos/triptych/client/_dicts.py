"""Converts plain dicts to the protos of messages, chat options and output constraints."""

import json
from collections.abc import Mapping
from typing import Any

from triptych.v1 import content_pb2
from triptych.v1.content_pb2 import ChatOptions, ContentPart, Message
from triptych.v1.inference_pb2 import StructuredOutput

JsonObject = Mapping[str, Any]

_PART_FIELDS = {
    str: "text",
    content_pb2.Image: "image",
    content_pb2.Audio: "audio",
    content_pb2.Video: "video",
    content_pb2.Document: "file",
}
_TOOL_CHOICES = {"auto": None, "none": "TOOL_CHOICE_NONE", "required": "TOOL_CHOICE_REQUIRED"}
_JSON_OPTIONS = ("chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs")


def json_text(value: Any) -> str:
    """Returns a value as the JSON text that the protos carry. A string is taken to be that already."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def to_message(message: Message | JsonObject) -> Message:
    """Converts a message in the shape of OpenAI's. Its parts may also be strings, or come from `image`."""
    if isinstance(message, Message):
        return message
    if not isinstance(message, Mapping):
        raise TypeError(
            f"a conversation must be a list of messages or dicts, and this one has a {type(message)}"
        )
    fields = {name: value for name, value in message.items() if value is not None}
    content = fields.get("content", ())
    fields["content"] = [
        to_part(part) for part in (content if isinstance(content, list | tuple) else [content])
    ]
    fields["tool_calls"] = [_tool_call_fields(call) for call in fields.get("tool_calls", ())]
    return Message(**fields)


def to_part(part: Any) -> ContentPart:
    """Converts a text, an attachment or one of OpenAI's content parts."""
    for part_type, name in _PART_FIELDS.items():
        if issubclass(type(part), part_type):
            return ContentPart(**{name: part})
    if not isinstance(part, Mapping):
        raise TypeError(f"a part of a message must be a string, a dict or an attachment, not {type(part)}")
    return ContentPart(**_part_fields(part))


def _part_fields(part: JsonObject) -> JsonObject:
    kind = str(part.get("type"))
    value: Any = part.get(kind)
    match kind, value:
        case "text", str():
            return {"text": value}
        case "image_url" | "audio_url" | "video_url", str():
            return {kind.removesuffix("_url"): {"url": value}}
        case "image_url" | "audio_url" | "video_url", {"url": url}:
            return {kind.removesuffix("_url"): {"url": url, **_detail_field(value)}}
        case "input_audio", {"data": data}:
            return {"audio": {"url": f"data:;base64,{data}"}}
        case "file", {"file_data": url}:
            content = value.get("content", "auto").replace("auto", "unspecified")
            fields = {"url": url, "filename": value.get("filename"), "pages": value.get("pages")}
            return {
                "file": {**fields, "content": f"DOCUMENT_CONTENT_{content.upper()}", **_detail_field(value)}
            }
    raise ValueError(
        f"a part of the type {kind!r} is unknown or lacks its field; "
        "the types are text, image_url, input_audio, audio_url, video_url and file"
    )


def _detail_field(options: JsonObject) -> JsonObject:
    return {"detail": "IMAGE_DETAIL_LOW"} if options.get("detail") == "low" else {}


def _tool_call_fields(call: JsonObject) -> JsonObject:
    function = call.get("function", call)
    return {"id": call.get("id"), "name": function["name"], "arguments": json_text(function["arguments"])}


def to_chat_options(chat: ChatOptions | JsonObject | None) -> ChatOptions | None:
    """Converts the fields of `ChatOptions`, in which `tools` and `tool_choice` have OpenAI's shapes."""
    if chat is None or isinstance(chat, ChatOptions):
        return chat
    fields = {name: value for name, value in chat.items() if value is not None}
    fields |= {name: json_text(fields[name]) for name in _JSON_OPTIONS if name in fields}
    fields["tools"] = [_tool_fields(tool.get("function", tool)) for tool in fields.get("tools", ())]
    match fields.get("tool_choice"):
        case {"function": {"name": name}}:
            fields |= {"tool_choice": _TOOL_CHOICES["required"], "tool_name": name}
        case str(choice) if choice in _TOOL_CHOICES:
            fields["tool_choice"] = _TOOL_CHOICES[choice]
    return ChatOptions(**fields)


def _tool_fields(function: JsonObject) -> JsonObject:
    return {**function, "parameters": json_text(function.get("parameters") or "")}


def to_structured_output(form: StructuredOutput | JsonObject | None) -> StructuredOutput | None:
    """Converts {"json_schema": SCHEMA}, {"regex": PATTERN} or {"choice": TEXTS}, each with any `strict`."""
    if form is None or isinstance(form, StructuredOutput):
        return form
    if unknown := form.keys() - StructuredOutput.DESCRIPTOR.fields_by_name.keys():
        raise ValueError(
            f"structured_output has no field {min(unknown)!r}; "
            'give {"json_schema": SCHEMA}, {"regex": PATTERN} or {"choice": TEXTS}'
        )
    fields = dict(form)
    if "json_schema" in fields:
        fields["json_schema"] = json_text(fields["json_schema"])
    if isinstance(fields.get("choice"), list | tuple):
        fields["choice"] = {"texts": fields["choice"]}
    return StructuredOutput(**fields)
