"""Builds requests and gathers responses, for both clients."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from triptych.v1 import content_pb2, inference_pb2, tokenizer_pb2
from triptych.v1.content_pb2 import Audio, ContentPart, Image, Message

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHUNK_BYTES = 1 << 20
_DETAILS = {"auto": content_pb2.IMAGE_DETAIL_UNSPECIFIED, "low": content_pb2.IMAGE_DETAIL_LOW}

File = bytes | str | os.PathLike[str]
"""A file's bytes, or its path."""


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
    return Image(data=_read(file), detail=_DETAILS[detail])


def audio(file: File) -> Audio:
    return Audio(data=_read(file))


def message(role: str, *content: str | Image) -> Message:
    parts = [ContentPart(text=part) if isinstance(part, str) else ContentPart(image=part) for part in content]
    return Message(role=role, content=parts)


def _read(file: File) -> bytes:
    return file if isinstance(file, bytes) else Path(file).read_bytes()


def generate_request(
    messages: str | Sequence[Message], cache_salt: str, sampling: Sampling
) -> inference_pb2.GenerateRequest:
    stop = sampling.get("stop")
    fields: dict[str, Any] = {**sampling, "stop": [stop] if isinstance(stop, str) else stop}
    return inference_pb2.GenerateRequest(
        messages=[message("user", messages)] if isinstance(messages, str) else messages,
        cache_salt=cache_salt,
        sampling=inference_pb2.SamplingParams(**fields),
    )


def transcribe_requests(
    recording: Audio, language: str | None, temperature: float | None
) -> Iterator[inference_pb2.TranscribeRequest]:
    # Built here, not in a generator, where gRPC would hide a wrong argument behind a cancelled call.
    data, config = (
        recording.data,
        inference_pb2.TranscriptionConfig(language=language or "", temperature=temperature),
    )
    pieces = (
        inference_pb2.TranscribeRequest(audio=data[start : start + _CHUNK_BYTES])
        for start in range(0, len(data), _CHUNK_BYTES)
    )
    return itertools.chain([inference_pb2.TranscribeRequest(config=config)], pieces)


def encode_request(media: Image | Audio) -> inference_pb2.EncodeRequest:
    if isinstance(media, Image):
        return inference_pb2.EncodeRequest(image=media)
    return inference_pb2.EncodeRequest(audio=media)


def tokenize_request(prompt: str | Sequence[Message]) -> tokenizer_pb2.TokenizeRequest:
    if isinstance(prompt, str):
        return tokenizer_pb2.TokenizeRequest(prompt=prompt)
    return tokenizer_pb2.TokenizeRequest(messages=prompt)


def gather_embeddings(pieces: Sequence[inference_pb2.EncodeResponse]) -> Embeddings:
    info = pieces[0].info
    return Embeddings(
        info.key, tuple(info.shape), info.dtype, info.cache_hit, b"".join(each.data for each in pieces)
    )
