"""The parts of a chat message's content, and their translation to gRPC. Media is passed on as its URL."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from triptych.core.errors import invalid
from triptych.gateway.protocol import MediaText, OpenAIBaseModel, Text
from triptych.v1 import content_pb2
from triptych.v1.content_pb2 import ContentPart

_PART_TYPES = ("text", "refusal", "image_url", "input_audio", "audio_url", "video_url", "file")
"""The values of a content part's `type`. Each is also the name of the field that holds the content."""
_DOCUMENT_CONTENTS = {
    "text": content_pb2.DOCUMENT_CONTENT_TEXT,
    "images": content_pb2.DOCUMENT_CONTENT_IMAGES,
}


Detail = Literal["auto", "low", "high", "original"]


def to_image_detail(detail: Detail | None) -> content_pb2.ImageDetail.ValueType:
    """Returns the gRPC value of an image's or a document's `detail`. Only "low" changes anything."""
    return content_pb2.IMAGE_DETAIL_LOW if detail == "low" else content_pb2.IMAGE_DETAIL_UNSPECIFIED


class MediaUrl(OpenAIBaseModel):
    """The http, https or data URL of a media file. `detail: low` encodes an image most cheaply."""

    ignored_params = ("format",)

    url: MediaText
    detail: Detail | None = None


class InputAudio(OpenAIBaseModel):
    """An audio file in base64. Its format is detected from the bytes."""

    ignored_params = ("format",)

    data: MediaText


class File(OpenAIBaseModel):
    """A PDF or a TIFF, in base64 or as a URL. `pages`, such as "1-3,7", and `content` choose parts of it."""

    file_data: MediaText | None = None
    file_id: Text | None = None
    filename: Text | None = None
    pages: Text | None = None
    content: Literal["auto", "text", "images"] | None = None
    detail: Detail | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        if self.file_data is None:
            raise invalid(
                f"{path}file_data", "it is required, since no files are stored for a file_id to name"
            )
        super().refuse_unsupported(path)

    def write_to(self, document: content_pb2.Document) -> None:
        document.url = self.file_data or ""
        document.filename = self.filename or ""
        document.pages = self.pages or ""
        if self.content in _DOCUMENT_CONTENTS:
            document.content = _DOCUMENT_CONTENTS[self.content]
        document.detail = to_image_detail(self.detail)


def _wrap_url(url: Any) -> Any:
    return {"url": url} if isinstance(url, str) else url


_MediaUrlOrString = Annotated[
    MediaUrl | None, BeforeValidator(_wrap_url, json_schema_input_type=MediaUrl | str | None)
]


class Part(OpenAIBaseModel):
    """One part of a message's content: text, media or a document. `type` names the field that is set."""

    ignored_params = ("annotations", "cache_control", "prompt_cache_breakpoint", "uuid")

    type: str
    text: Text | None = None
    refusal: Text | None = None
    image_url: _MediaUrlOrString = None
    input_audio: InputAudio | None = None
    audio_url: _MediaUrlOrString = None
    video_url: _MediaUrlOrString = None
    file: File | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        """Also refuses a part of an unknown type, or whose fields do not match its type."""
        param = path.removesuffix(".")
        if self.type not in _PART_TYPES:
            supported = "text, image_url, input_audio, audio_url, video_url and file"
            raise invalid(param, f"parts of the type {self.type[:40]!r} are not supported, only {supported}")
        if getattr(self, self.type) is None:
            raise invalid(param, f"a part of the type {self.type} needs the field {self.type}")
        for name in _PART_TYPES:
            if name != self.type and getattr(self, name):
                raise invalid(path + name, f"it has no place in a part of the type {self.type}")
        super().refuse_unsupported(path)

    def write_to(self, part: ContentPart) -> None:
        """Fills in an empty gRPC content part. Media stays a URL."""
        if self.image_url:
            part.image.url = self.image_url.url
            part.image.detail = to_image_detail(self.image_url.detail)
        elif self.audio_url:
            part.audio.url = self.audio_url.url
        elif self.video_url:
            part.video.url = self.video_url.url
        elif self.file:
            self.file.write_to(part.file)
        elif self.input_audio:
            part.audio.url = f"data:;base64,{self.input_audio.data}"
        else:
            part.text = self.text or self.refusal or ""
