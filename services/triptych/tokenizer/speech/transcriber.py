"""The base class of the speech models' transcribers, and the options of one transcription."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import IO, ClassVar

from triptych.core.errors import invalid
from triptych.core.settings import Settings
from triptych.core.streams import SharedConcurrencyLimit
from triptych.internal.v1.decoder_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, GenerateResponse
from triptych.models.languages import LANGUAGES
from triptych.models.processing import MediaItem
from triptych.tokenizer.media.audio import AudioReader
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.language import LanguageTracker
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.thread_pools import run_in_media_pool
from triptych.v1.transcription_pb2 import (
    TIMESTAMPS_WORDS,
    Timestamps,
    TranscribeResponse,
    TranscriptionConfig,
    TranscriptionSummary,
)


@dataclass
class TranscriptionRequest:
    """The validated options of a transcription."""

    language: str = ""
    """A language code. "" means that it is to be detected, and the transcriber then sets the first."""
    translate: bool = False
    previous_token_ids: tuple[int, ...] = ()
    """The caller's prompt, which Whisper reads as the text before the audio."""
    context: str = ""
    """The caller's prompt, for a model that reads it as text beside each clip."""
    timestamps: int = 0
    """A `Timestamps` value. 0 asks for none."""
    temperature: float = 0.0
    seed: int = 0
    language_tracker: LanguageTracker = field(default_factory=LanguageTracker)
    """The languages detected so far. Copies share it, so it spans the utterances of a live session."""

    @classmethod
    def from_config(
        cls, config: TranscriptionConfig, language: str, previous_token_ids: tuple[int, ...] = ()
    ) -> "TranscriptionRequest":
        """Validates the options that do not depend on the model, and adds those that do."""
        if not 0 <= config.temperature < math.inf:
            raise invalid("temperature", f"must be 0 or more, not {config.temperature}")
        if config.timestamps not in Timestamps.values():
            raise invalid("timestamps", f"{config.timestamps} is unknown")
        return cls(
            language=language,
            translate=config.translate,
            previous_token_ids=previous_token_ids,
            timestamps=config.timestamps,
            temperature=config.temperature,
            seed=config.seed,
        )

    @property
    def word_timestamps(self) -> bool:
        """Whether the caller wants each word's times, besides each phrase's."""
        return self.timestamps == TIMESTAMPS_WORDS


class Transcriber(ABC):
    """Transcribes audio of any length with one speech model, by sending parts of it through the pipeline."""

    is_streaming: ClassVar[bool]
    """Whether the model writes text while the audio is still arriving."""

    def __init__(self, sample_rate: int, settings: Settings) -> None:
        self.sample_rate = sample_rate
        self._max_audio_seconds = settings.max_audio_seconds
        # Bounds the windows or segments in flight, over all transcriptions.
        self._concurrency_limit = SharedConcurrencyLimit(settings.max_parallel_windows)

    @abstractmethod
    def parse_config(self, config: TranscriptionConfig) -> TranscriptionRequest:
        """Validates a caller's options, and refuses those that the model cannot honor."""

    @abstractmethod
    def prompt_token_ids(self, request: TranscriptionRequest) -> tuple[int, ...]:
        """Returns the prompt that is reported in a transcription's usage."""

    @abstractmethod
    def clip_request(self, request: TranscriptionRequest, samples: Samples) -> ProcessedRequest:
        """Returns the decoder request for a clip that is short enough to need no cutting."""

    @abstractmethod
    def clip_item(self, samples: Samples) -> MediaItem:
        """Returns a clip's item for an Encode call, or refuses if the clip cannot be one item."""

    @abstractmethod
    def _transcribe_chunks(
        self,
        pipeline: Pipeline,
        request: TranscriptionRequest,
        chunks: AsyncIterator[Samples],
        start_seconds: float,
    ) -> AsyncGenerator[TranscribeResponse]:
        """Yields the deltas of `transcribe`. It may set `request.language`."""

    def open_audio(self, file: IO[bytes], param: str) -> AudioReader:
        """Opens a file for reading at the model's sample rate. Errors name the request's field `param`."""
        return AudioReader(file, self.sample_rate, self._max_audio_seconds, param)

    async def transcribe(
        self,
        pipeline: Pipeline,
        request: TranscriptionRequest,
        chunks: AsyncIterator[Samples],
        start_seconds: float = 0,
    ) -> AsyncGenerator[TranscribeResponse]:
        """Yields the transcript of one file or utterance as deltas, and then its summary.

        An empty chunk means that live audio has stalled. `start_seconds` is the time of the first sample.
        """
        # A copy, so that the next file or utterance does not take a detected language for a given one.
        request = replace(request)
        num_samples = 0
        num_tokens = 0
        has_text = False

        async def counted_chunks() -> AsyncIterator[Samples]:
            nonlocal num_samples
            async for chunk in chunks:
                num_samples += len(chunk)
                yield chunk

        deltas = self._transcribe_chunks(pipeline, request, counted_chunks(), start_seconds)
        async with aclosing(deltas):
            async for delta in deltas:
                if not has_text:
                    delta.text = delta.text.lstrip()
                    has_text = bool(delta.text)
                num_tokens += len(delta.token_ids)
                yield delta
        summary = TranscriptionSummary(
            language=request.language,
            language_name=LANGUAGES.get(request.language, request.language),
            duration_seconds=num_samples / self.sample_rate,
            prompt_tokens=len(self.prompt_token_ids(request)),
            completion_tokens=num_tokens,
        )
        yield TranscribeResponse(summary=summary, position_seconds=start_seconds + summary.duration_seconds)

    async def generate(
        self, pipeline: Pipeline, request: ProcessedRequest
    ) -> AsyncGenerator[GenerateResponse]:
        """Answers a chat request with the transcript of its `audio_files`, as a decoder's stream."""
        sampling = request.sampling
        transcription = self.parse_config(TranscriptionConfig(temperature=sampling.temperature))
        transcription.seed = sampling.seed
        num_tokens_left = sampling.max_tokens
        for param, data in request.audio_files.items():
            reader = await run_in_media_pool(self.open_audio, io.BytesIO(data), param)
            async with aclosing(self.transcribe(pipeline, transcription, reader.chunks())) as deltas:
                async for delta in deltas:
                    if len(delta.token_ids) >= num_tokens_left:
                        token_ids = delta.token_ids[:num_tokens_left]
                        yield GenerateResponse(token_ids=token_ids, finish_reason=FINISH_REASON_LENGTH)
                        return
                    num_tokens_left -= len(delta.token_ids)
                    yield GenerateResponse(token_ids=delta.token_ids)
        yield GenerateResponse(finish_reason=FINISH_REASON_STOP)
