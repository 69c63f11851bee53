"""/v1/audio/transcriptions and /v1/audio/translations."""

import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, ClassVar, Literal

from fastapi import UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import Field

from triptych.core import subtitles
from triptych.core.errors import RequestError, invalid, renaming_params
from triptych.gateway.backends import Backend
from triptych.gateway.errors import envelope
from triptych.gateway.events import END, event, event_stream
from triptych.gateway.requests.parameters import Int64, Parameters, Text
from triptych.rpc.channels import send
from triptych.rpc.tensors import CHUNK_BYTES
from triptych.v1 import transcription_pb2 as wire
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.transcription_pb2 import Segment, TranscribeRequest, TranscribeResponse, TranscriptionConfig

Granularity = Literal["word", "segment"]


class AudioForm(Parameters):
    without_effect = (
        "chunking_strategy",
        *(
            f"chunking_strategy[{key}]"
            for key in ("type", "threshold", "prefix_padding_ms", "silence_duration_ms")
        ),
        "user",
    )
    neutral: ClassVar = {"to_language": ("", "en")}

    file: UploadFile
    model: str | None = None
    language: Text = ""
    prompt: Text = ""
    temperature: float = 0
    seed: Int64 = 0
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    # The SDKs send a list with brackets, and people by hand without.
    bracketed: list[Granularity] = Field([], alias="timestamp_granularities[]")
    timestamp_granularities: list[Granularity] = Field([])

    def to_config(self, translate: bool) -> TranscriptionConfig:
        self.refuse_unsupported()
        timed = self.response_format not in ("json", "text")
        words = "word" in self.bracketed + self.timestamp_granularities
        if words and self.response_format != "verbose_json":
            raise invalid("timestamp_granularities", "words need the response_format verbose_json")
        if self.stream and timed:
            raise invalid("stream", "it needs the response_format json or text")
        segments = wire.TIMESTAMPS_SEGMENTS if timed else wire.TIMESTAMPS_UNSPECIFIED
        return TranscriptionConfig(
            model=self.model or "",
            language=self.language,
            prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            translate=translate,
            timestamps=wire.TIMESTAMPS_WORDS if words else segments,
        )


async def transcribe(backend: Backend, form: AudioForm, *, translate: bool = False) -> Response:
    config = form.to_config(translate)

    async def upload(call: Any) -> None:
        await send(call, TranscribeRequest(config=config))
        await form.file.seek(0)
        while not call.done() and (audio := await form.file.read(CHUNK_BYTES)):
            await send(call, TranscribeRequest(audio=audio))
        await call.done_writing()

    pieces = _renamed(
        backend.stream(lambda channel, options: InferenceServiceStub(channel).Transcribe(**options), upload)
    )
    # The first says that the file has opened, so a refusal has its own status.
    await anext(pieces)
    await form.file.close()
    if form.stream:
        return event_stream(_events(pieces))
    whole, texts = TranscribeResponse(), []
    async for piece in pieces:
        whole.MergeFrom(piece)
        texts.append(piece.text)
    whole.text = "".join(texts)
    usage = {"type": "duration", "seconds": math.ceil(whole.summary.duration_seconds)}
    match form.response_format:
        case "json":
            return JSONResponse({"text": whole.text, "usage": usage})
        case "text":
            return PlainTextResponse(whole.text + "\n")
        case "verbose_json":
            return JSONResponse(_verbose(whole, config) | {"usage": usage})
        case format:
            cues = (
                subtitles.cue(format, number, each.start_seconds, each.end_seconds, each.text)
                for number, each in enumerate(whole.segments, 1)
            )
            return PlainTextResponse(subtitles.heading(format) + "".join(cues))


async def _renamed(pieces: AsyncGenerator[TranscribeResponse]) -> AsyncGenerator[TranscribeResponse]:
    with renaming_params({"audio": "file"}):
        async with aclosing(pieces):
            async for piece in pieces:
                yield piece


async def _events(pieces: AsyncIterator[TranscribeResponse]) -> AsyncGenerator[str]:
    texts = []
    try:
        async for piece in pieces:
            if piece.text:
                texts.append(piece.text)
                yield event({"type": "transcript.text.delta", "delta": piece.text})
    except RequestError as error:
        yield event(envelope(error))
        return
    yield event({"type": "transcript.text.done", "text": "".join(texts)}) + END


def _verbose(whole: TranscribeResponse, config: TranscriptionConfig) -> dict[str, Any]:
    body = {
        "task": "translate" if config.translate else "transcribe",
        "language": "english" if config.translate else whole.summary.language_name,
        "duration": whole.summary.duration_seconds,
        "text": whole.text,
        "segments": [_segment(index, each) for index, each in enumerate(whole.segments)],
    }
    words = [
        {"word": word.text.strip(), "start": word.start_seconds, "end": word.end_seconds}
        for segment in whole.segments
        for word in segment.words
    ]
    return body | ({"words": words} if config.timestamps == wire.TIMESTAMPS_WORDS else {})


def _segment(index: int, segment: Segment) -> dict[str, Any]:
    figures = ("text", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    return {
        "id": index,
        "seek": round(100 * segment.window_start_seconds),
        "start": segment.start_seconds,
        "end": segment.end_seconds,
        "tokens": list(segment.token_ids),
    } | {name: getattr(segment, name) for name in figures}
