"""The turns of a conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from triptych.core.errors import invalid
from triptych.gateway.requests.parameters import Items, JsonObject, Parameters, Text, as_json
from triptych.v1 import content_pb2
from triptych.v1.content_pb2 import IMAGE_DETAIL_LOW, IMAGE_DETAIL_UNSPECIFIED, Audio, ContentPart, Image

_PART_TYPES = ("text", "refusal", "image_url", "input_audio", "audio_url")


class MediaUrl(Parameters):
    without_effect = ("format",)

    url: Text
    detail: Literal["auto", "low", "high", "original"] | None = None


class InputAudio(Parameters):
    # The format is told from the bytes.
    without_effect = ("format",)

    data: Text


_Url = Annotated[
    MediaUrl | None,
    BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url, MediaUrl | str | None),
]


class Part(Parameters):
    without_effect = ("annotations", "cache_control", "prompt_cache_breakpoint", "uuid")

    type: str
    text: Text | None = None
    refusal: Text | None = None
    image_url: _Url = None
    input_audio: InputAudio | None = None
    audio_url: _Url = None

    def refuse_unsupported(self, path: str = "") -> None:
        if self.type not in _PART_TYPES:
            supported = "text, image_url, input_audio and audio_url"
            raise invalid(
                path[:-1], f"parts of the type {self.type[:40]!r} are not supported, only {supported}"
            )
        if getattr(self, self.type) is None:
            raise invalid(path[:-1], f"a part of the type {self.type} needs the field {self.type}")
        if others := [name for name in _PART_TYPES if name != self.type and getattr(self, name)]:
            raise invalid(path + others[0], f"it has no place in a part of the type {self.type}")
        super().refuse_unsupported(path)

    def to_proto(self) -> ContentPart:
        if picture := self.image_url:
            detail = IMAGE_DETAIL_LOW if picture.detail == "low" else IMAGE_DETAIL_UNSPECIFIED
            return ContentPart(image=Image(url=picture.url, detail=detail))
        if self.audio_url:
            return ContentPart(audio=Audio(url=self.audio_url.url))
        if self.input_audio:
            return ContentPart(audio=Audio(url=f"data:;base64,{self.input_audio.data}"))
        return ContentPart(text=self.text or self.refusal or "")


class FunctionCall(Parameters):
    without_effect = ("parsed_arguments",)

    name: Text
    arguments: Text | JsonObject | None = None


class ToolCall(Parameters):
    without_effect = ("index",)

    id: Text | None = None
    type: Literal["function"] | None = None
    function: FunctionCall

    def to_proto(self) -> content_pb2.ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else as_json(arguments)
        return content_pb2.ToolCall(id=self.id or "", name=self.function.name, arguments=text)


def _as_parts(content: Any) -> Any:
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class Message(Parameters):
    # Clients send back whole the messages that they were given.
    without_effect = ("annotations", "cache_control", "parsed", "provider_specific_fields")
    neutral: ClassVar = {"reasoning": ("",), "reasoning_content": ("",)}

    role: Text
    content: Annotated[Items[Part] | None, BeforeValidator(_as_parts, str | list[Part] | None)] = None
    refusal: Text | None = None
    name: Text | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: Text | None = None

    def to_proto(self) -> content_pb2.Message:
        parts = [part.to_proto() for part in self.content or ()]
        return content_pb2.Message(
            role=self.role,
            content=parts + ([ContentPart(text=self.refusal)] if self.refusal else []),
            tool_calls=[call.to_proto() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id or "",
            name=self.name or "",
        )
