"""Transcribes with Whisper: cuts the audio into windows, decodes them concurrently, and joins their text."""

import itertools
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace

from triptych.core.errors import invalid
from triptych.core.settings import Settings
from triptych.core.streams import chain_concurrently
from triptych.models.processing import MediaItem
from triptych.models.speech import WindowProcessor
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.cutting import Window, cut_windows
from triptych.tokenizer.speech.transcriber import Transcriber, TranscriptionRequest
from triptych.tokenizer.speech.transcript import Phrase, TimedText, all_words
from triptych.tokenizer.speech.whisper_window import WhisperModel, WindowTranscription
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.transcription_pb2 import TranscribeResponse, TranscriptionConfig

_MAX_PROMPT_CHARS = 4096
_SAME_WORD_SECONDS = 0.5
"""Equal words in two windows are the same spoken word if their ends are closer than this."""
_DISAGREEMENT_WEIGHT = 4
"""In joining windows, how much more a difference in a word's times costs than distance from the middle."""


class WhisperTranscriber(Transcriber):
    """The transcriber of a model that cross-attends to one window of audio at a time."""

    is_streaming = False

    def __init__(
        self,
        processor: WindowProcessor,
        vocabulary: Vocabulary,
        keys: MediaKeys,
        context_length: int,
        settings: Settings,
    ) -> None:
        super().__init__(processor.sample_rate, settings)
        self._processor = processor
        self._model = WhisperModel(processor, vocabulary, keys, context_length)

    def parse_config(self, config: TranscriptionConfig) -> TranscriptionRequest:
        # With the space, no special token or timestamp can be typed.
        prompt = config.prompt[-_MAX_PROMPT_CHARS:].strip().replace("<|", "< |")
        previous_token_ids = []
        if prompt:
            previous_token_ids = self._model.vocabulary.encode_raw(f" {prompt}", add_special_tokens=False)
        language = self._processor.resolve_language(config.language, translate=config.translate)
        return TranscriptionRequest.from_config(config, language, tuple(previous_token_ids))

    def prompt_token_ids(self, request: TranscriptionRequest) -> tuple[int, ...]:
        return self._model.decoder_prompt(request, with_timestamps=False).token_ids

    def clip_request(self, request: TranscriptionRequest, samples: Samples) -> ProcessedRequest:
        item = self.clip_item(samples)
        return self._model.decoding_request(request, item, with_timestamps=bool(request.timestamps))

    def clip_item(self, samples: Samples) -> MediaItem:
        if len(samples) > self._processor.window_samples:
            window_seconds = self._processor.window_samples / self.sample_rate
            raise invalid("audio", f"it lasts longer than the {window_seconds:g} s that the tower takes")
        return self._model.window_item(samples)

    async def _transcribe_chunks(
        self,
        pipeline: Pipeline,
        request: TranscriptionRequest,
        chunks: AsyncIterator[Samples],
        start_seconds: float,
    ) -> AsyncGenerator[TranscribeResponse]:
        windows = cut_windows(chunks, self.sample_rate, self._processor.window_samples)
        transcriptions = (
            self._transcribe_window(pipeline, request, window, start_seconds) async for window in windows
        )
        # The phrases of a window that overlaps the next, which are held until the two can be merged.
        held_phrases: list[Phrase] = []
        previous_window_end = start_seconds
        previous_word_end = start_seconds
        with self._concurrency_limit.join() as max_concurrency:
            # Windows run one at a time until the first with speech has given the language of the rest.
            results = chain_concurrently(transcriptions, lambda: max_concurrency() if request.language else 1)
            async with aclosing(results):
                async for window, window_start, phrases in results:
                    finished: list[Phrase] = []
                    if window.overlaps_previous:
                        finished, phrases = merge_overlap(
                            held_phrases, phrases, start=window_start, end=previous_window_end
                        )
                    if window.overlaps_next:
                        held_phrases = phrases
                    else:
                        finished += phrases
                    # Two windows may disagree about the times near their cut, but times must not go back.
                    for word in all_words(finished):
                        word.start = max(word.start, previous_word_end)
                        word.end = max(word.start, word.end)
                        previous_word_end = word.end
                    window_end = window_start + len(window.samples) / self.sample_rate
                    yield _to_response(request, finished, position_seconds=window_end)
                    previous_window_end = window_end

    async def _transcribe_window(
        self, pipeline: Pipeline, request: TranscriptionRequest, window: Window, start_seconds: float
    ) -> AsyncGenerator[tuple[Window, float, list[Phrase]]]:
        """Yields one result for `chain_concurrently`: the window, its start time and its phrases."""
        window_start = start_seconds + window.start_sample / self.sample_rate
        phrases = await WindowTranscription(self._model, pipeline, request, window, window_start).run()
        yield window, window_start, phrases


def _to_response(
    request: TranscriptionRequest, phrases: list[Phrase], position_seconds: float
) -> TranscribeResponse:
    segments = [phrase.to_proto(request.word_timestamps) for phrase in phrases]
    return TranscribeResponse(
        text="".join(segment.text for segment in segments),
        token_ids=[token_id for segment in segments for token_id in segment.token_ids],
        segments=segments if request.timestamps else None,
        position_seconds=position_seconds,
    )


def merge_overlap(
    earlier: list[Phrase], later: list[Phrase], start: float, end: float
) -> tuple[list[Phrase], list[Phrase]]:
    """Trims the phrases of two windows that both cover `start` to `end` seconds, so that no word repeats.

    The text changes windows after a word near the middle on which they agree, or else at the middle.
    """
    earlier_words = all_words(earlier)
    later_words = all_words(later)
    middle = (start + end) / 2
    earlier_indices = [index for index, word in enumerate(earlier_words) if word.end > start]
    later_indices = [index for index, word in enumerate(later_words) if word.start < end]

    matches = []
    for earlier_index, later_index in itertools.product(earlier_indices, later_indices):
        earlier_word = earlier_words[earlier_index]
        later_word = later_words[later_index]
        disagreement = abs(earlier_word.end - later_word.end)
        if disagreement < _SAME_WORD_SECONDS and _normalize(earlier_word.text) == _normalize(later_word.text):
            cost = abs(earlier_word.end - middle) + _DISAGREEMENT_WEIGHT * disagreement
            matches.append((cost, earlier_index, later_index))

    if matches:
        _, earlier_index, later_index = min(matches)
        kept = {*earlier_words[: earlier_index + 1], *later_words[later_index + 1 :]}
    else:
        kept = {word for word in earlier_words if (word.start + word.end) / 2 < middle}
        kept |= {word for word in later_words if (word.start + word.end) / 2 >= middle}
    return _keep_words(earlier, kept), _keep_words(later, kept)


def _keep_words(phrases: list[Phrase], kept: set[TimedText]) -> list[Phrase]:
    """Returns the phrases with only the words in `kept`, and without those that this leaves empty."""
    trimmed = []
    for phrase in phrases:
        if words := [word for word in phrase.words if word in kept]:
            trimmed.append(replace(phrase, words=words))
    return trimmed


def _normalize(word: str) -> str:
    return re.sub(r"\W", "", word).casefold()
