"""POST /v1/audio/transcriptions and /v1/audio/translations, which upload a file to a `Transcribe` call."""

import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Form, Request, UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import Field

from triptych.core import subtitles
from triptych.core.errors import RequestError, invalid, renaming_params
from triptych.gateway.calls import call_with_failover
from triptych.gateway.errors import error_body
from triptych.gateway.exchange import current_exchange, timings_field
from triptych.gateway.protocol import Int64, JsonObject, OpenAIBaseModel, Text
from triptych.gateway.remote_models import RemoteModel, get_remote_models
from triptych.gateway.speech.connection import start_transcribe
from triptych.gateway.sse import SSE_DONE, sse_event, sse_response
from triptych.rpc.channels import send
from triptych.rpc.tensors import CHUNK_BYTES
from triptych.v1 import transcription_pb2
from triptych.v1.transcription_pb2 import Segment, TranscribeRequest, TranscribeResponse, TranscriptionConfig

router = APIRouter()

Granularity = Literal["word", "segment"]
_SEEK_FRAMES_PER_SECOND = 100
"""The unit of a segment's `seek`, which OpenAI gives in mel frames of 10 ms."""


class AudioForm(OpenAIBaseModel):
    """The multipart form of a transcription or translation request."""

    ignored_params = (
        "chunking_strategy",
        "chunking_strategy[type]",
        "chunking_strategy[threshold]",
        "chunking_strategy[prefix_padding_ms]",
        "chunking_strategy[silence_duration_ms]",
        "user",
    )
    noop_values: ClassVar = {
        "to_language": ("", "en"),
        "include": ("",),
        "include[]": ("",),
        "known_speaker_names[]": ("",),
        # vLLM's.
        "hotwords": ("",),
        "max_completion_tokens": (),
        "use_beam_search": ("false", "False"),
        "n": ("1",),
        "top_k": ("0", "-1"),
        **dict.fromkeys(("top_p", "repetition_penalty"), ("1", "1.0")),
        **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), ("0", "0.0")),
    }

    file: UploadFile
    model: str | None = None
    language: Text = ""
    prompt: Text = ""
    temperature: float = 0
    seed: Int64 = 0
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    include_timings: bool = False
    # OpenAI's SDKs put brackets after the name of a list, and hand-written requests often do not.
    bracketed_granularities: list[Granularity] = Field([], alias="timestamp_granularities[]")
    timestamp_granularities: list[Granularity] = Field([])
    max_line_width: int = subtitles.CueLimits.max_line_width
    max_line_count: int = subtitles.CueLimits.max_line_count
    max_cue_seconds: float = subtitles.CueLimits.max_cue_seconds

    def to_config(self, *, translate: bool) -> TranscriptionConfig:
        """Builds the gRPC config, or raises `InvalidRequest`."""
        self.refuse_unsupported()
        wants_segments = self.response_format not in ("json", "text")
        wants_words = "word" in self.bracketed_granularities + self.timestamp_granularities
        if wants_words and self.response_format != "verbose_json":
            raise invalid("timestamp_granularities", "words need the response_format verbose_json")
        if self.stream and wants_segments:
            raise invalid("stream", "it needs the response_format json or text")
        # Subtitles are cut at word times.
        if wants_words or self.response_format in ("srt", "vtt"):
            timestamps = transcription_pb2.TIMESTAMPS_WORDS
        elif wants_segments:
            timestamps = transcription_pb2.TIMESTAMPS_SEGMENTS
        else:
            timestamps = transcription_pb2.TIMESTAMPS_UNSPECIFIED
        return TranscriptionConfig(
            model=self.model or "",
            language=self.language,
            prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            translate=translate,
            timestamps=timestamps,
        )


_MultipartAudioForm = Annotated[AudioForm, Form(media_type="multipart/form-data")]


@router.post("/v1/audio/transcriptions")
async def create_transcription(form: _MultipartAudioForm, raw_request: Request) -> Response:
    """Transcribes an audio file in the language that is spoken."""
    model = get_remote_models(raw_request).find_audio_model(form.model)
    return await _transcribe(model, form, translate=False)


@router.post("/v1/audio/translations")
async def create_translation(form: _MultipartAudioForm, raw_request: Request) -> Response:
    """Translates the speech of an audio file into English text."""
    model = get_remote_models(raw_request).find_audio_model(form.model)
    return await _transcribe(model, form, translate=True)


async def _transcribe(model: RemoteModel, form: AudioForm, *, translate: bool) -> Response:
    """Uploads the form's file to a tokenizer, and returns the transcript, streamed if the form asks."""
    config = form.to_config(translate=translate)
    exchange = current_exchange()
    exchange.includes_timings = form.include_timings
    cue_limits = subtitles.CueLimits(form.max_line_width, form.max_line_count, form.max_cue_seconds)

    async def upload(call: Any) -> None:
        await send(call, TranscribeRequest(config=config))
        # After a failover the upload starts again.
        await form.file.seek(0)
        while not call.done():
            audio = await form.file.read(CHUNK_BYTES)
            if not audio:
                break
            await send(call, TranscribeRequest(audio=audio))
        await call.done_writing()

    deltas = _rename_audio_param(call_with_failover(model, start_transcribe, upload))
    # The first response only says that the file has opened. Waiting for it lets a refusal have its status.
    await anext(deltas)
    await form.file.close()
    if form.stream:
        exchange.start_keepalives()
        # So may a refusal for the wait in a queue.
        return sse_response(_stream_events(await anext(deltas), deltas))
    if form.response_format == "srt" or form.response_format == "vtt":
        return PlainTextResponse(await _collect_subtitles(deltas, form.response_format, cue_limits))
    return _full_response(await _collect(deltas), form, config)


async def _rename_audio_param(
    deltas: AsyncGenerator[TranscribeResponse],
) -> AsyncGenerator[TranscribeResponse]:
    """Passes deltas on, and makes an error about the gRPC field `audio` name the form's `file`."""
    with renaming_params({"audio": "file"}):
        async with aclosing(deltas):
            async for delta in deltas:
                yield delta


async def _stream_events(
    first: TranscribeResponse, deltas: AsyncIterator[TranscribeResponse]
) -> AsyncGenerator[str]:
    """Yields OpenAI's server-sent events for a transcript: each delta, then the whole text."""
    texts = []
    delta: TranscribeResponse | None = first
    try:
        while delta:
            if delta.text:
                texts.append(delta.text)
                yield sse_event({"type": "transcript.text.delta", "delta": delta.text})
            delta = await anext(deltas, None)
    except RequestError as error:
        yield sse_event(error_body(error))
        return
    yield sse_event({"type": "transcript.text.done", "text": "".join(texts)} | timings_field()) + SSE_DONE


async def _collect(deltas: AsyncIterator[TranscribeResponse]) -> TranscribeResponse:
    """Joins all the deltas of a transcript into one message."""
    transcript = TranscribeResponse()
    texts = []
    async for delta in deltas:
        # MergeFrom appends to repeated fields, but overwrites the text.
        transcript.MergeFrom(delta)
        texts.append(delta.text)
    transcript.text = "".join(texts)
    return transcript


async def _collect_subtitles(
    deltas: AsyncIterator[TranscribeResponse], format: subtitles.Format, limits: subtitles.CueLimits
) -> str:
    """Returns a subtitle file. Each delta is formatted as it comes, so no step holds the event loop long."""
    writer = subtitles.CueWriter(format, limits)
    cues = [writer.format_segment(segment.words) async for delta in deltas for segment in delta.segments]
    return subtitles.format_header(format) + "".join(cues)


def _full_response(transcript: TranscribeResponse, form: AudioForm, config: TranscriptionConfig) -> Response:
    """Returns a finished transcript as `json`, `text` or `verbose_json`."""
    usage = {"type": "duration", "seconds": math.ceil(transcript.summary.duration_seconds)}
    match form.response_format:
        case "json":
            return JSONResponse({"text": transcript.text, "usage": usage} | timings_field())
        case "text":
            return PlainTextResponse(transcript.text + "\n")
        case _:
            return JSONResponse(_format_verbose(transcript, config) | {"usage": usage} | timings_field())


def _format_verbose(transcript: TranscribeResponse, config: TranscriptionConfig) -> JsonObject:
    """Formats a transcript as `verbose_json`, with its segments and, if asked for, its words."""
    body: JsonObject = {
        "task": "translate" if config.translate else "transcribe",
        "language": "english" if config.translate else transcript.summary.language_name,
        "duration": transcript.summary.duration_seconds,
        "text": transcript.text,
        "segments": [
            _format_segment(index, segment, config) for index, segment in enumerate(transcript.segments)
        ],
    }
    if config.timestamps == transcription_pb2.TIMESTAMPS_WORDS:
        body["words"] = [
            {"word": word.text.strip(), "start": word.start_seconds, "end": word.end_seconds}
            for segment in transcript.segments
            for word in segment.words
        ]
    return body


def _format_segment(index: int, segment: Segment, config: TranscriptionConfig) -> JsonObject:
    return {
        "id": index,
        "seek": round(_SEEK_FRAMES_PER_SECOND * segment.window_start_seconds),
        "start": segment.start_seconds,
        "end": segment.end_seconds,
        "tokens": list(segment.token_ids),
        "text": segment.text,
        "language": "english" if config.translate else segment.language_name,
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }
