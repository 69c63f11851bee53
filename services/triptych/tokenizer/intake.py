"""Readies a request: screens it, fetches its media, and has the rest done on the right thread."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from triptych.core.errors import invalid
from triptych.core.settings import Settings
from triptych.tokenizer.chat.attachments import attachments
from triptych.tokenizer.dictation import Dictation, last_recordings
from triptych.tokenizer.job import Media
from triptych.tokenizer.media.fetcher import Fetcher
from triptych.tokenizer.media.sources import Source, file_bytes
from triptych.tokenizer.questions import Question
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.threads import on_media_thread, on_text_thread
from triptych.v1.content_pb2 import ChatOptions, Message
from triptych.v1.inference_pb2 import EncodeRequest, GenerateRequest

Result = TypeVar("Result")
_FEW_PARTS = 64


class Intake:
    def __init__(self, model: ServedModel, fetcher: Fetcher, settings: Settings) -> None:
        self._model, self._fetcher = model, fetcher
        self.max_bytes = settings.max_request_bytes
        kinds = {"image": model.chat and model.chat.pictures, "audio": model.speech}
        self._limits = {kind: settings.media_limit(kind) for kind, taken in kinds.items() if taken}

    async def question(self, request: GenerateRequest) -> Question:
        questions = self._model.require_questions()
        sources = {} if request.HasField("prompt") else await self._attachments(request.messages)
        return await self._prepare(sources, questions.read, request)

    async def dictation(self, request: GenerateRequest) -> Dictation:
        sources = last_recordings(request, await self._attachments(request.messages))
        speech, vocabulary = self._model.require_speech(), self._model.vocabulary
        return await self._prepare(sources, Dictation.read, speech, vocabulary, request, sources)

    async def token_ids(self, messages: Sequence[Message], options: ChatOptions) -> list[int]:
        tokenize = self._model.require_chat().tokenize
        return (await self._prepare(await self._attachments(messages), tokenize, messages, options)).token_ids

    async def media(self, request: EncodeRequest) -> Media:
        if request.HasField("image"):
            pictures, image = self._model.require_pictures(), request.image
            overrides = await on_text_thread("screen", pictures.overrides, request.mm_processor_kwargs)
            return (await self._prepare({"image": image}, pictures.prepare, image, "image", overrides))[0]
        if request.HasField("audio"):
            speech, audio = self._model.require_speech(), request.audio
            return await self._prepare(
                {"audio": audio}, lambda: speech.read_one_window(file_bytes(audio, "audio"))
            )
        raise invalid("media", "give an image or audio")

    async def _attachments(self, messages: Sequence[Message]) -> dict[str, Source]:
        arguments = messages, self._limits, self._model.context_length
        if len(messages) <= _FEW_PARTS and sum(len(message.content) for message in messages) <= _FEW_PARTS:
            return attachments(*arguments)
        return await on_text_thread("screen", attachments, *arguments)

    async def _prepare(
        self, sources: dict[str, Source], work: Callable[..., Result], *arguments: Any
    ) -> Result:
        if not sources:
            return await on_text_thread("prepare", work, *arguments)
        await self._fetcher.fill_in(sources)
        return await on_media_thread("prepare", work, *arguments)
