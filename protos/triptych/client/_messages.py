"""Builds requests and gathers responses, for both clients."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from triptych.v1 import content_pb2, inference_pb2, tokenizer_pb2, transcription_pb2
from triptych.v1.content_pb2 import Audio, ChatOptions, ContentPart, Image, Message
from triptych.v1.inference_pb2 import RawPrompt
from triptych.v1.transcription_pb2 import TranscribeRequest

_CHUNK_BYTES = 1 << 20
_DETAILS = {"auto": content_pb2.IMAGE_DETAIL_UNSPECIFIED, "low": content_pb2.IMAGE_DETAIL_LOW}
_TIMESTAMPS = {None: None, "segments": "TIMESTAMPS_SEGMENTS", "words": "TIMESTAMPS_WORDS"}

File = bytes | str | os.PathLike[str]
"""A file's bytes, its path, or (but not to `transcribe`) a URL for the server to read."""


class Sampling(TypedDict, total=False):
    """The fields of `triptych.v1.SamplingParams`. One left out, or None, takes the model's default."""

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


class Transcription(TypedDict, total=False):
    """The fields of `triptych.v1.TranscriptionConfig`."""

    language: str | None
    prompt: str | None
    translate: bool | None
    timestamps: Literal["segments", "words"] | None
    temperature: float | None
    seed: int | None


@dataclass(frozen=True)
class Embeddings:
    key: str
    shape: tuple[int, ...]
    dtype: str
    cache_hit: bool
    data: bytes
    """Row by row, little-endian."""


def image(file: File, *, detail: Literal["auto", "low"] = "auto") -> Image:
    if detail not in _DETAILS:
        raise ValueError(f"detail must be 'auto' or 'low', not {detail!r}")
    return Image(**_source(file), detail=_DETAILS[detail])


def audio(file: File) -> Audio:
    return Audio(**_source(file))


def message(role: str, *content: str | Image | Audio) -> Message:
    return Message(role=role, content=map(_part, content))


def _part(content: str | Image | Audio) -> ContentPart:
    if isinstance(content, str):
        return ContentPart(text=content)
    return ContentPart(audio=content) if isinstance(content, Audio) else ContentPart(image=content)


def _is_url(file: File) -> bool:
    return isinstance(file, str) and file.lower().startswith(("http://", "https://", "data:"))


def _source(file: File) -> dict[str, Any]:
    if _is_url(file):
        return {"url": file}
    return {"data": file if isinstance(file, bytes) else Path(file).read_bytes()}


def generate_request(
    prompt: str | Sequence[Message] | RawPrompt, sampling: Sampling, **fields: Any
) -> inference_pb2.GenerateRequest:
    stop = sampling.get("stop")
    values: dict[str, Any] = {**sampling, "stop": [stop] if isinstance(stop, str) else stop}
    if isinstance(prompt, RawPrompt):
        fields["prompt"] = prompt
    else:
        fields["messages"] = [message("user", prompt)] if isinstance(prompt, str) else prompt
    return inference_pb2.GenerateRequest(sampling=inference_pb2.SamplingParams(**values), **fields)


def transcribe_requests(recording: Audio | File, options: Transcription) -> Iterator[TranscribeRequest]:
    # Done here, not in a generator, where gRPC would hide a wrong argument behind a cancelled call.
    config = _config(options)
    if _is_url(recording.url if isinstance(recording, Audio) else recording):
        raise ValueError("a recording to transcribe must be a file or its bytes, not a URL")
    source = recording.data if isinstance(recording, Audio) else recording
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")  # noqa: SIM115

    def requests() -> Iterator[TranscribeRequest]:
        with file:
            yield TranscribeRequest(config=config)
            while data := file.read(_CHUNK_BYTES):
                yield TranscribeRequest(audio=data)

    return requests()


def live_config(sample_rate: int, pause_detection: bool, options: Transcription) -> TranscribeRequest:
    config = _config(options)
    config.live.sample_rate = sample_rate
    if pause_detection:
        config.live.pause_detection.SetInParent()
    return TranscribeRequest(config=config)


def _config(options: Transcription) -> transcription_pb2.TranscriptionConfig:
    if (timestamps := options.get("timestamps")) not in _TIMESTAMPS:
        raise ValueError(f"timestamps must be 'segments', 'words' or None, not {timestamps!r}")
    values: dict[str, Any] = {**options, "timestamps": _TIMESTAMPS[timestamps]}
    return transcription_pb2.TranscriptionConfig(**values)


def encode_request(media: Image | Audio, mm_processor_kwargs: str) -> inference_pb2.EncodeRequest:
    if isinstance(media, Image):
        return inference_pb2.EncodeRequest(image=media, mm_processor_kwargs=mm_processor_kwargs)
    return inference_pb2.EncodeRequest(audio=media, mm_processor_kwargs=mm_processor_kwargs)


def tokenize_request(
    prompt: str | Sequence[Message] | RawPrompt, chat: ChatOptions | None
) -> tokenizer_pb2.TokenizeRequest:
    prompt = RawPrompt(text=prompt) if isinstance(prompt, str) else prompt
    if isinstance(prompt, RawPrompt):
        return tokenizer_pb2.TokenizeRequest(prompt=prompt, chat=chat)
    return tokenizer_pb2.TokenizeRequest(messages=prompt, chat=chat)


def gather_embeddings(pieces: Sequence[inference_pb2.EncodeResponse]) -> Embeddings:
    info = pieces[0].info
    return Embeddings(
        info.key, tuple(info.shape), info.dtype, info.cache_hit, b"".join(each.data for each in pieces)
    )
