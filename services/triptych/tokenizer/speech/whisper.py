"""Transcribes with Whisper: cuts the audio into windows, decodes them concurrently, and joins their text."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace

from triptych.core.errors import invalid
from triptych.core.settings import Settings
from triptych.core.streams import chain_concurrently
from triptych.models.processing import MediaItem
from triptych.models.speech import WindowProcessor
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.cutting import Window, cut_windows
from triptych.tokenizer.speech.language import LanguageGuess, LanguageTracker
from triptych.tokenizer.speech.speech_detector import SpeechDetector
from triptych.tokenizer.speech.transcriber import Transcriber, TranscriptionRequest
from triptych.tokenizer.speech.transcript import Phrase, all_words
from triptych.tokenizer.speech.whisper_model import WhisperModel
from triptych.tokenizer.speech.whisper_overlap import merge_overlap
from triptych.tokenizer.speech.whisper_section import SectionTranscription, WindowContext
from triptych.tokenizer.speech.whisper_window import transcribe_window
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.transcription_pb2 import TranscribeResponse, TranscriptionConfig

_MAX_PROMPT_CHARS = 4096
_MAX_HELD_WINDOWS = 3
"""The most windows that wait for a later one to show their language."""


@dataclass(frozen=True)
class _TranscribedWindow:
    """A window, the time in seconds at which it starts, and the transcriptions of its sections."""

    window: Window
    start_seconds: float
    sections: list[SectionTranscription]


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
        self._detector = SpeechDetector()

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
        # A copy, since `request.language` is about to be set to the first language that is detected.
        given = replace(request)
        transcriptions = (
            self._transcribe_window(pipeline, given, window, start_seconds) async for window in windows
        )
        # The phrases of a window that overlaps the next, which are held until the two can be merged.
        held_phrases: list[Phrase] = []
        previous_window_end = start_seconds
        previous_word_end = start_seconds
        with self._concurrency_limit.join() as max_concurrency:
            transcribed = chain_concurrently(transcriptions, max_concurrency)
            results = _settle_languages(transcribed, request.language_tracker)
            async with aclosing(transcribed), aclosing(results):
                async for result in results:
                    window = result.window
                    window_start = result.start_seconds
                    phrases = [phrase for section in result.sections for phrase in section.phrases]
                    if phrases and not request.language:
                        request.language = phrases[0].stats.language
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
    ) -> AsyncGenerator[_TranscribedWindow]:
        """Yields one result, for `chain_concurrently`."""
        window_start = start_seconds + window.start_sample / self.sample_rate
        has_overlap = window.overlaps_previous or window.overlaps_next
        context = WindowContext(self._model, pipeline, request, window_start, has_overlap)
        sections = await transcribe_window(context, window, self._detector)
        yield _TranscribedWindow(window, window_start, sections)


async def _settle_languages(
    windows: AsyncIterator[_TranscribedWindow], tracker: LanguageTracker
) -> AsyncGenerator[_TranscribedWindow]:
    """Passes windows on, once each section whose own language is doubtful is in a language spoken nearby.

    Windows are decoded side by side, but settled in order, so the result does not depend on timing.
    """
    held: list[_TranscribedWindow] = []
    async for window in windows:
        held.append(window)
        if not tracker.known:
            guesses = _guesses_for_text(held)
            reliable = [guess for guess in guesses if guess.is_reliable]
            if reliable:
                tracker.add(reliable[0].best)
            elif guesses and len(held) < _MAX_HELD_WINDOWS:
                continue
            elif guesses:
                tracker.add(max(guesses, key=lambda guess: guess.strength).best)
        for settled in held:
            yield await _apply_tracker(settled, tracker)
        held = []
    if held:
        # These agree with each other, but are too doubtful to bind a live session's next utterance.
        tracker = LanguageTracker()
        tracker.add(max(_guesses_for_text(held), key=lambda guess: guess.strength).best)
        for settled in held:
            yield await _apply_tracker(settled, tracker)


def _guesses_for_text(windows: list[_TranscribedWindow]) -> list[LanguageGuess]:
    """Returns the language guesses of the sections that have words."""
    sections = [section for window in windows for section in window.sections]
    return [section.guess for section in sections if section.guess and section.phrases]


async def _apply_tracker(window: _TranscribedWindow, tracker: LanguageTracker) -> _TranscribedWindow:
    """Transcribes again each section for which the tracker chooses another language, and updates it."""
    for section in window.sections:
        if not section.guess or not (section.phrases or section.section.speech_runs):
            continue
        language = tracker.choose(section.guess)
        if language != section.language:
            await section.run(language)
        if section.phrases:
            tracker.add(language)
    return window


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
