"""Builds the gRPC requests of `Client` and `AsyncClient` from Python values, and joins their responses."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from triptych.client._dicts import (
    JsonObject,
    json_text,
    to_chat_options,
    to_message,
    to_part,
    to_structured_output,
)
from triptych.v1 import content_pb2
from triptych.v1.content_pb2 import Audio, ChatOptions, Document, Image, Message, Video
from triptych.v1.inference_pb2 import (
    EncodeRequest,
    EncodeResponse,
    GenerateRequest,
    RawPrompt,
    SamplingParams,
    StructuredOutput,
)
from triptych.v1.tokenizer_pb2 import TokenizeRequest
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscriptionConfig

_CHUNK_BYTES = 1 << 20
"""The most bytes of an audio file that go in one gRPC message."""
_IMAGE_DETAILS = {"auto": content_pb2.IMAGE_DETAIL_UNSPECIFIED, "low": content_pb2.IMAGE_DETAIL_LOW}
_DOCUMENT_CONTENTS = {
    "auto": content_pb2.DOCUMENT_CONTENT_UNSPECIFIED,
    "text": content_pb2.DOCUMENT_CONTENT_TEXT,
    "images": content_pb2.DOCUMENT_CONTENT_IMAGES,
}
_TIMESTAMPS = {None: None, "segments": "TIMESTAMPS_SEGMENTS", "words": "TIMESTAMPS_WORDS"}

File = bytes | str | os.PathLike[str]
"""A file's bytes, its path, or a URL for the server to fetch. `transcribe` does not take a URL."""
Prompt = str | Sequence[Message | JsonObject] | RawPrompt
"""A text, a conversation of protos or of dicts in OpenAI's shape, or a prompt for no chat template."""


class Sampling(TypedDict, total=False):
    """The fields of `triptych.v1.SamplingParams`. A field that is omitted or None has the model's default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logit_bias: Mapping[int, float] | None
    n: int | None
    logprobs: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    min_tokens: int | None
    stop_token_ids: Sequence[int] | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    bad_words: Sequence[str] | None
    repetition_detection: Mapping[str, int] | None
    thinking_token_budget: int | None
    prompt_logprobs: int | None
    truncate_prompt_tokens: int | None
    priority: int | None


class Transcription(TypedDict, total=False):
    """The fields of `triptych.v1.TranscriptionConfig` that are keyword arguments of a transcription."""

    language: str | None
    prompt: str | None
    translate: bool | None
    timestamps: Literal["segments", "words"] | None
    temperature: float | None
    seed: int | None


@dataclass(frozen=True)
class Embeddings:
    """The embeddings of an image or of audio, as the language model receives them."""

    key: str
    """The cache key. Equal keys mean equal embeddings."""
    shape: tuple[int, ...]
    """The number of tokens, then the width of each token's embedding."""
    dtype: str
    """The type of the values: "float32", "bfloat16" or "float16"."""
    cache_hit: bool
    """Whether the embeddings were already in the encoder's cache."""
    data: bytes
    """The values, row-major and little-endian."""


def image(file: File, *, detail: Literal["auto", "low"] = "auto") -> Image:
    """Builds an image for `message` or `encode`. The detail "low" asks for the model's smallest encoding."""
    return Image(**_source_field(file), detail=_image_detail(detail))


def _image_detail(detail: str) -> content_pb2.ImageDetail.ValueType:
    if detail not in _IMAGE_DETAILS:
        raise ValueError(f"detail must be 'auto' or 'low', not {detail!r}")
    return _IMAGE_DETAILS[detail]


def video(file: File) -> Video:
    """Builds a video for `message`."""
    return Video(**_source_field(file))


def document(
    file: File,
    *,
    pages: str = "",
    content: Literal["auto", "text", "images"] = "auto",
    detail: Literal["auto", "low"] = "auto",
) -> Document:
    """Builds a PDF or a TIFF for `message`. `pages` is such as "1-3,7", and by default means all."""
    if content not in _DOCUMENT_CONTENTS:
        raise ValueError(f"content must be 'auto', 'text' or 'images', not {content!r}")
    name = "" if isinstance(file, bytes) or _is_url(file) else Path(file).name
    return Document(
        **_source_field(file),
        filename=name.encode(errors="replace").decode(),
        pages=pages,
        content=_DOCUMENT_CONTENTS[content],
        detail=_image_detail(detail),
    )


def audio(file: File) -> Audio:
    """Builds audio for `message`, `encode` or `transcribe`."""
    return Audio(**_source_field(file))


def message(role: str, *content: str | Image | Audio | Video | Document) -> Message:
    """Builds one message of a conversation from its role and its text, media and documents, in order."""
    return Message(role=role, content=[to_part(part) for part in content])


def _is_url(file: File) -> bool:
    return isinstance(file, str) and file.lower().startswith(("http://", "https://", "data:"))


def _source_field(file: File) -> dict[str, Any]:
    """Returns the `url` or `data` field of an attachment. A path is read here, on the client."""
    if _is_url(file):
        return {"url": file}
    return {"data": file if isinstance(file, bytes) else Path(file).read_bytes()}


def generate_request(
    prompt: Prompt,
    sampling: Sampling,
    *,
    chat: ChatOptions | JsonObject | None,
    structured_output: StructuredOutput | JsonObject | None,
    cache_salt: str,
) -> GenerateRequest:
    """Builds the request of a `Generate` call. A string prompt becomes one user message."""
    sampling_fields: dict[str, Any] = dict(sampling)
    stop = sampling.get("stop")
    if isinstance(stop, str):
        sampling_fields["stop"] = [stop]
    if max_tokens := sampling.get("max_tokens"):
        # It is a ceiling, so a value such as sys.maxsize means the same as int32's largest.
        sampling_fields["max_tokens"] = min(max_tokens, 2**31 - 1)
    if isinstance(prompt, str):
        prompt = [message("user", prompt)]
    return GenerateRequest(
        prompt=prompt if isinstance(prompt, RawPrompt) else None,
        messages=None if isinstance(prompt, RawPrompt) else map(to_message, prompt),
        sampling=SamplingParams(**sampling_fields),
        chat=to_chat_options(chat),
        structured_output=to_structured_output(structured_output),
        cache_salt=cache_salt,
    )


def transcribe_requests(source: Audio | File, options: Transcription) -> Iterator[TranscribeRequest]:
    """Returns the requests of a `Transcribe` call for a file: the config, then the file in chunks."""
    # Arguments are checked outside the generator, where gRPC would report an error as a cancelled call.
    config = _transcription_config(options)
    if _is_url(source.url if isinstance(source, Audio) else source):
        raise ValueError("a recording to transcribe must be a file or its bytes, not a URL")
    if isinstance(source, Audio):
        source = source.data
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")  # noqa: SIM115

    def requests() -> Iterator[TranscribeRequest]:
        with file:
            yield TranscribeRequest(config=config)
            while chunk := file.read(_CHUNK_BYTES):
                yield TranscribeRequest(audio=chunk)

    return requests()


def live_config_request(
    options: Transcription, *, sample_rate: int, pause_detection: bool
) -> TranscribeRequest:
    """Builds the first request of a live `Transcribe` call. `sample_rate` is in Hz."""
    config = _transcription_config(options)
    config.live.sample_rate = sample_rate
    if pause_detection:
        config.live.pause_detection.SetInParent()
    return TranscribeRequest(config=config)


def _transcription_config(options: Transcription) -> TranscriptionConfig:
    timestamps = options.get("timestamps")
    if timestamps not in _TIMESTAMPS:
        raise ValueError(f"timestamps must be 'segments', 'words' or None, not {timestamps!r}")
    fields: dict[str, Any] = {**options, "timestamps": _TIMESTAMPS[timestamps]}
    return TranscriptionConfig(**fields)


def encode_request(media: Image | Audio, mm_processor_kwargs: str | JsonObject) -> EncodeRequest:
    """Builds the request of an `Encode` call."""
    if isinstance(media, Image):
        return EncodeRequest(image=media, mm_processor_kwargs=json_text(mm_processor_kwargs))
    return EncodeRequest(audio=media, mm_processor_kwargs=json_text(mm_processor_kwargs))


def tokenize_request(prompt: Prompt, chat: ChatOptions | JsonObject | None) -> TokenizeRequest:
    """Builds the request of a `Tokenize` call. A string prompt is raw text, not a user message."""
    if isinstance(prompt, str):
        prompt = RawPrompt(text=prompt)
    if isinstance(prompt, RawPrompt):
        return TokenizeRequest(prompt=prompt, chat=to_chat_options(chat))
    return TokenizeRequest(messages=map(to_message, prompt), chat=to_chat_options(chat))


def join_embeddings(chunks: Sequence[EncodeResponse]) -> Embeddings:
    """Joins all the responses of an `Encode` call."""
    info = chunks[0].info
    return Embeddings(
        key=info.key,
        shape=tuple(info.shape),
        dtype=info.dtype,
        cache_hit=info.cache_hit,
        data=b"".join(chunk.data for chunk in chunks),
    )
