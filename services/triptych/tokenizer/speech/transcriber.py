"""What both kinds of speech model offer, and the messages of one utterance."""

import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Protocol

from triptych.core.errors import invalid
from triptych.models.languages import LANGUAGES
from triptych.tokenizer.job import Media, ProcessedRequest
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.v1.transcription_pb2 import (
    Timestamps,
    TranscribeResponse,
    TranscriptionConfig,
    TranscriptionSummary,
)


@dataclass
class Task:
    language: str = ""
    """Set once it has been detected."""
    translate: bool = False
    context: tuple[int, ...] = ()
    timestamps: int = 0
    temperature: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, config: TranscriptionConfig, language: str, context: tuple[int, ...] = ()) -> "Task":
        if not 0 <= config.temperature < math.inf:
            raise invalid("temperature", f"must be 0 or more, not {config.temperature}")
        if config.timestamps not in Timestamps.values():
            raise invalid("timestamps", f"{config.timestamps} is unknown")
        return cls(language, config.translate, context, config.timestamps, config.temperature, config.seed)


class Transcriber(Protocol):
    sample_rate: int
    is_streaming: bool

    def task(self, config: TranscriptionConfig) -> Task:
        """Refuses what the model cannot do."""

    def job(self, task: Task, samples: Samples) -> ProcessedRequest:
        """For a short clip."""

    def prompt_ids(self, task: Task) -> tuple[int, ...]: ...

    def media(self, samples: Samples) -> Media:
        """What `Encode` gives the embeddings of."""

    def pieces(
        self, pipeline: Pipeline, task: Task, blocks: AsyncIterator[Samples], start: float
    ) -> AsyncGenerator[TranscribeResponse]:
        """An empty block says that the audio has stalled. Times count on from `start`."""


async def transcribe(
    transcriber: Transcriber, pipeline: Pipeline, task: Task, blocks: AsyncIterator[Samples], start: float = 0
) -> AsyncGenerator[TranscribeResponse]:
    task, samples, tokens, begun = replace(task), 0, 0, False

    async def counted() -> AsyncIterator[Samples]:
        nonlocal samples
        async for block in blocks:
            samples += len(block)
            yield block

    async with aclosing(transcriber.pieces(pipeline, task, counted(), start)) as pieces:
        async for piece in pieces:
            piece.text = piece.text if begun else piece.text.lstrip()
            begun, tokens = begun or bool(piece.text), tokens + len(piece.token_ids)
            yield piece
    summary = TranscriptionSummary(
        language=task.language,
        language_name=LANGUAGES.get(task.language, task.language),
        duration_seconds=samples / transcriber.sample_rate,
        prompt_tokens=len(transcriber.prompt_ids(task)),
        completion_tokens=tokens,
    )
    yield TranscribeResponse(summary=summary, position_seconds=start + summary.duration_seconds)
