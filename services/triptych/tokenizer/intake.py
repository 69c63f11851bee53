"""Readies a request: screens it, fetches its media, and has the rest done on the right thread."""

import io
from collections.abc import AsyncIterator, Callable, Sequence
from typing import IO, Any, TypeVar

from triptych.core.errors import invalid
from triptych.core.settings import Settings
from triptych.tokenizer.answers.question import Question
from triptych.tokenizer.chat.attachments import attachments
from triptych.tokenizer.job import Media
from triptych.tokenizer.media.audio import AudioFile
from triptych.tokenizer.media.fetcher import Fetcher
from triptych.tokenizer.media.sources import Source, file_bytes
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.speech.dictation import Dictation, last_recordings
from triptych.tokenizer.speech.files import receive_file
from triptych.tokenizer.threads import run_in_media_pool, run_in_text_pool
from triptych.v1.content_pb2 import ChatOptions, Message
from triptych.v1.inference_pb2 import EncodeRequest, GenerateRequest
from triptych.v1.transcription_pb2 import TranscribeRequest

Result = TypeVar("Result")
_FEW_PARTS = 64
_CLIP_SECONDS = 70
"""More than any window, so a recording that is too long is known without reading it all."""


class Intake:
    def __init__(self, model: ServedModel, fetcher: Fetcher, settings: Settings) -> None:
        self._model, self._fetcher = model, fetcher
        self._settings = settings
        kinds = {"image": model.chat and model.chat.pictures, "audio": model.speech}
        self._limits = {kind: settings.media_limit(kind) for kind, taken in kinds.items() if taken}

    async def question(self, request: GenerateRequest) -> Question:
        questions = self._model.require_questions()
        sources = {} if request.HasField("prompt") else await self._attachments(request.messages)
        return await self._prepare(sources, questions.read, request)

    async def dictation(self, request: GenerateRequest) -> Dictation:
        sources = last_recordings(request, await self._attachments(request.messages))
        speech = self._model.require_speech()
        return await self._prepare(sources, Dictation.read, speech, request, sources, self._open)

    async def recording(self, requests: AsyncIterator[TranscribeRequest]) -> AudioFile:
        file = await receive_file(requests, self._settings.max_audio_bytes)
        return await run_in_media_pool("open audio", self._open, file, "audio")

    async def token_ids(self, messages: Sequence[Message], options: ChatOptions) -> list[int]:
        tokenize = self._model.require_chat().tokenize
        return (await self._prepare(await self._attachments(messages), tokenize, messages, options)).token_ids

    async def media(self, request: EncodeRequest) -> Media:
        if request.HasField("image"):
            pictures, image = self._model.require_pictures(), request.image
            overrides = await run_in_text_pool("screen", pictures.overrides, request.mm_processor_kwargs)
            return (await self._prepare({"image": image}, pictures.prepare, image, "image", overrides))[0]
        if request.HasField("audio"):
            self._model.require_speech()
            return await self._prepare({"audio": request.audio}, self._clip, request.audio)
        raise invalid("media", "give an image or audio")

    def _open(self, file: IO[bytes], param: str) -> AudioFile:
        return AudioFile(
            file, self._model.require_speech().sample_rate, self._settings.max_audio_seconds, param
        )

    def _clip(self, audio: Source) -> Media:
        recording = self._open(io.BytesIO(file_bytes(audio, "audio")), "audio")
        return self._model.require_speech().media(recording.beginning(_CLIP_SECONDS))

    async def _attachments(self, messages: Sequence[Message]) -> dict[str, Source]:
        arguments = messages, self._limits, self._model.context_length
        if len(messages) <= _FEW_PARTS and sum(len(message.content) for message in messages) <= _FEW_PARTS:
            return attachments(*arguments)
        return await run_in_text_pool("screen", attachments, *arguments)

    async def _prepare(
        self, sources: dict[str, Source], work: Callable[..., Result], *arguments: Any
    ) -> Result:
        if not sources:
            return await run_in_text_pool("prepare", work, *arguments)
        await self._fetcher.fill_in(sources)
        return await run_in_media_pool("prepare", work, *arguments)
