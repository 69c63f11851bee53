"""Transcribes one section of a window with Whisper, with temperature fallback and word timestamps."""

import itertools
import math
import re
from contextlib import aclosing
from dataclasses import dataclass, replace

from triptych.core.subtitles import SENTENCE_END
from triptych.internal.v1.decoder_pb2 import GenerateResponse
from triptych.models.processing import MediaItem
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.language import LanguageGuess
from triptych.tokenizer.speech.sections import Section
from triptych.tokenizer.speech.transcriber import TranscriptionRequest
from triptych.tokenizer.speech.transcript import (
    DecodingStats,
    Phrase,
    TimedText,
    all_words,
    compression_ratio,
    normalize,
    split_words,
)
from triptych.tokenizer.speech.voice_activity import TimeRange
from triptych.tokenizer.speech.whisper_model import WhisperModel
from triptych.tokenizer.speech.whisper_result import (
    NO_SPEECH_THRESHOLD,
    SHORT_TEXT_LOGPROB_THRESHOLD,
    DecodingResult,
)
from triptych.tokenizer.speech.whisper_timing import (
    MIN_MISSED_SECONDS,
    SEEK_MARGIN_SECONDS,
    adjust_word_times,
    find_missed_speech,
    next_seek,
    time_of_token,
)
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.thread_pools import run_in_media_pool

_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
"""The temperatures of Whisper's authors."""

# The detector errs most in the first seconds of music. So little speech needs the model's agreement.
_MIN_CLEAR_SPEECH_SECONDS = 2.5
_CLEAR_NO_SPEECH_THRESHOLD = 0.25
# Over music Whisper writes a few unlikely words or a loop, while a song gets a steady flow of likely ones.
_MIN_TOKENS_PER_LOUD_SECOND = 0.5
_MAX_UNTIMED_SECONDS = 12
_MIN_TOKENS_PER_SPEECH_SECOND = 2.8
"""With fewer, a decoding without timestamps may have left speech out."""
_MAX_LEADING_SILENCE_SECONDS = 1.0
"""Whisper's first timestamp must be early, so a longer silence at a window's start is skipped."""
_MAX_MISTIMED_LETTERS = 20
_ATTENTION_LEAD_SECONDS = 0.08
"""How early cross-attention reaches a word's sound: the median for whisper-base on synthetic speech."""
_PUNCTUATION = re.compile("[.,!?;:]+")


@dataclass(frozen=True)
class WindowContext:
    """What the sections of one window share."""

    model: WhisperModel
    pipeline: Pipeline
    request: TranscriptionRequest
    start_seconds: float
    """The time in the audio at which the window begins."""
    has_overlap: bool
    """Whether the window overlaps another. The two are merged by their words' times."""


class SectionTranscription:
    """The work of transcribing one section. `is_whole_audio` says that the audio has no other.

    Times in the private methods are in seconds from the section's start. `seek` is where a decoding begins.
    """

    def __init__(self, context: WindowContext, section: Section, *, is_whole_audio: bool = False) -> None:
        self.section = section
        self.guess: LanguageGuess | None = None
        """The evidence for the section's language, or None if the caller gave it."""
        self.language = ""
        """The language of `phrases`."""
        self.phrases: list[Phrase] = []
        """The result of the last `run`, timed from the start of the audio."""
        self.uncertain_time: float | None = None
        """Where in the section the last `run` was unsure of its text or passed speech over, if anywhere."""
        self._context = context
        self._model = context.model
        self._processor = context.model.processor
        self._request = context.request
        self._activity = section.activity
        self._start_in_audio = context.start_seconds + section.start
        window_seconds = self._processor.window_samples / self._processor.sample_rate
        self._seconds_per_encoder_token = window_seconds / self._processor.num_encoder_tokens
        self._with_word_times = context.request.word_timestamps or context.has_overlap
        # Whisper makes slightly fewer errors without timestamps, but then nothing shows what it has left out.
        # The choice ignores the response format, so that every format has the same words.
        self._may_go_untimed = (
            is_whole_audio and section.is_continuous and section.seconds <= _MAX_UNTIMED_SECONDS
        )
        self._first_seek = 0.0
        if self._activity.start > _MAX_LEADING_SILENCE_SECONDS:
            self._first_seek = self._activity.start - SEEK_MARGIN_SECONDS

    async def guess_language(self) -> LanguageGuess:
        """Asks the model for the section's language, and sets `guess`."""
        item = await self._item(self._first_seek, self.section.seconds)
        [logprobs] = (await self._generate(self._model.language_request(item))).logprobs
        probabilities = {
            self._processor.find_language([token_id]): math.exp(logprob)
            for token_id, logprob in zip(logprobs.top_token_ids, logprobs.top, strict=True)
        }
        whole = TimeRange(0, self.section.seconds)
        seconds = self._activity.speech_seconds(*whole) or self._activity.loud_seconds(*whole)
        self.guess = LanguageGuess(probabilities, seconds)
        return self.guess

    async def run(self, language: str) -> None:
        """Transcribes the section as speech in `language`, and sets `phrases`."""
        self.language = language
        self.uncertain_time = None
        self._request = replace(self._request, language=language)
        phrases = await self._transcribe_untimed() if self._may_go_untimed else None
        self.phrases = await self._transcribe_timed() if phrases is None else phrases
        for word in all_words(self.phrases):
            word.start += self._start_in_audio
            word.end += self._start_in_audio

    async def _transcribe_untimed(self) -> list[Phrase] | None:
        """Returns the sentences of one decoding without timestamps, or None if it seems wrong or short."""
        seek = self._first_seek
        end = self.section.seconds
        item = await self._item(seek, end)
        result = await self._decode(self._request, item, seek, with_timestamps=False)
        if not self._is_speech(result, seek, end):
            return []
        min_tokens = _MIN_TOKENS_PER_SPEECH_SECOND * self._activity.speech_seconds(seek, end)
        if result.is_repetitive or result.is_unlikely or len(result.text_logprobs) < min_tokens:
            return None
        texts = self._split_at_timestamps(result.token_ids, seek, end)
        self.uncertain_time = time_of_token(texts, result.find_unlikely_run())
        if not texts or not self._request.timestamps:
            return [Phrase([text], result.stats) for text in texts]
        words = all_words(await self._to_aligned_phrases(texts, result.stats, item, seek, end))
        adjust_word_times(words, self._activity)
        phrases = [Phrase(words[:1], result.stats)]
        for previous, word in itertools.pairwise(words):
            # The period of an abbreviation has no pause after it.
            if SENTENCE_END.search(previous.text) and word.start > previous.end:
                phrases.append(Phrase([], result.stats))
            phrases[-1].words.append(word)
        return phrases

    async def _transcribe_timed(self) -> list[Phrase]:
        """Decodes with timestamps to the section's end, and then the detected speech that they pass over."""
        phrases: list[Phrase] = []
        covered: list[TimeRange] = []
        tried: list[TimeRange] = []
        seek: float | None = self._first_seek
        while seek is not None:
            tried.append(TimeRange(seek, self.section.seconds))
            new_phrases, times = await self._transcribe_range(*tried[-1])
            if not self._repeats(new_phrases, phrases, tried[-1]):
                phrases += new_phrases
            covered += times
            seek = next_seek(seek, times[-1].end, self._activity) if times else None

        for start, end in find_missed_speech(self.section, covered):
            if any(abs(start - other.start) + abs(end - other.end) < MIN_MISSED_SECONDS for other in tried):
                continue
            tried.append(TimeRange(start, end))
            new_phrases, _ = await self._transcribe_range(start, end)
            if not self._repeats(new_phrases, phrases, tried[-1]):
                num_earlier = sum(phrase.words[0].start < start for phrase in phrases)
                phrases[num_earlier:num_earlier] = new_phrases

        words = all_words(phrases)
        if not self._with_word_times:
            for word in words:
                word.start, word.end = self._activity.trim(word.start, word.end, is_word=False)
        elif words:
            adjust_word_times(words, self._activity)
        return phrases

    def _repeats(self, new_phrases: list[Phrase], phrases: list[Phrase], stretch: TimeRange) -> bool:
        """Returns whether a stretch has only a word or two, which were written already but timed wrongly."""
        is_short = self._activity.speech_seconds(*stretch) < 2 * MIN_MISSED_SECONDS
        is_few_words = len(_letters(new_phrases)) < _MAX_MISTIMED_LETTERS
        return is_short and is_few_words and _letters(new_phrases) in _letters(phrases)

    async def _transcribe_range(self, seek: float, end: float) -> tuple[list[Phrase], list[TimeRange]]:
        """Decodes once between two times. Returns the phrases, and the model's timestamps for each."""
        item = await self._item(seek, end)
        result = await self._decode_with_fallback(item, seek, end)
        if not result:
            return [], []
        texts = self._split_at_timestamps(result.token_ids, seek, end)
        if seek == self._first_seek and end == self.section.seconds:
            self.uncertain_time = time_of_token(texts, result.find_unlikely_run())
        else:
            self.uncertain_time = time_of_token(texts, len(result.text_logprobs) // 2)
        texts = [text for text in texts if text.start < self._activity.end]
        times = [TimeRange(text.start, text.end) for text in texts]
        if texts and self._with_word_times:
            return await self._to_aligned_phrases(texts, result.stats, item, seek, end), times
        return [Phrase([text], result.stats) for text in texts], times

    async def _item(self, seek: float, end: float) -> MediaItem:
        return await run_in_media_pool(
            lambda: self._model.window_item(self.section.leveled_samples(seek, end))
        )

    async def _decode_with_fallback(self, item: MediaItem, seek: float, end: float) -> DecodingResult | None:
        """Decodes at rising temperatures while the text is repetitive or unlikely. None means no speech."""
        request = self._request
        temperatures = [request.temperature]
        temperatures += [value for value in _FALLBACK_TEMPERATURES if value > request.temperature]
        results = []
        for index, temperature in enumerate(temperatures):
            attempt = replace(request, temperature=temperature, seed=request.seed ^ index)
            result = await self._decode(attempt, item, seek, with_timestamps=True)
            # Only the first attempt can show speech, since a hotter one is unlikely whatever was said.
            if index == 0 and not self._is_speech(result, seek, end):
                return None
            if not result.is_repetitive and not result.is_unlikely:
                return result
            results.append(result)
        return max(results, key=lambda result: (not result.is_repetitive, result.stats.avg_logprob))

    def _is_speech(self, result: DecodingResult, seek: float, end: float) -> bool:
        """Weighs the model's evidence against the detector's. Either is enough if it is strong."""
        if not any(run.start < end and run.end > seek for run in self.section.speech_runs):
            min_tokens = _MIN_TOKENS_PER_LOUD_SECOND * self._activity.loud_seconds(seek, end)
            return result.is_convincing and len(result.text_logprobs) >= min_tokens
        is_short = self._activity.speech_seconds(seek, end) < _MIN_CLEAR_SPEECH_SECONDS
        was_passed_over = seek > self._first_seek
        if is_short and (was_passed_over or self.section.is_cut_from_other_sound):
            is_likely = result.stats.avg_logprob > SHORT_TEXT_LOGPROB_THRESHOLD
            threshold = NO_SPEECH_THRESHOLD if is_likely else _CLEAR_NO_SPEECH_THRESHOLD
            return result.is_convincing or result.stats.no_speech_prob < threshold
        return not result.is_silence

    async def _generate(self, request: ProcessedRequest) -> GenerateResponse:
        """Runs a request to its end, and returns all its outputs as one message."""
        merged = GenerateResponse()
        async with aclosing(self._context.pipeline.generate(request)) as outputs:
            async for output in outputs:
                merged.MergeFrom(output)
        return merged

    async def _decode(
        self, request: TranscriptionRequest, item: MediaItem, seek: float, *, with_timestamps: bool
    ) -> DecodingResult:
        """Decodes an item once, drops the special tokens from the output, and measures its quality."""
        output = await self._generate(
            self._model.decoding_request(request, item, with_timestamps=with_timestamps)
        )
        eos_token_id = self._processor.eos_token_id
        special_token_ids = range(eos_token_id, self._processor.timestamp_begin)
        token_ids = [token_id for token_id in output.token_ids if token_id not in special_token_ids]
        text = self._model.vocabulary.decode([token_id for token_id in token_ids if token_id < eos_token_id])
        logprobs = [each.chosen for each in output.logprobs]
        stats = DecodingStats(
            window_start_seconds=round(self._start_in_audio + seek, 3),
            temperature=request.temperature,
            avg_logprob=sum(logprobs) / (len(token_ids) + 1),
            compression_ratio=compression_ratio(text.strip()),
            no_speech_prob=math.exp(output.logprobs[0].no_speech),
            language=self.language,
        )
        is_text = [token_id < eos_token_id for token_id in output.token_ids]
        return DecodingResult(token_ids, list(itertools.compress(logprobs, is_text)), stats)

    def _split_at_timestamps(self, token_ids: list[int], seek: float, end: float) -> list[TimedText]:
        """Returns the texts between timestamp tokens. One with no timestamp after it lasts until `end`."""
        timestamp_begin = self._processor.timestamp_begin

        def to_seconds(token_id: int) -> float:
            return min(seek + (token_id - timestamp_begin) * self._seconds_per_encoder_token, end)

        texts: list[TimedText] = []
        start = seek
        for is_timestamp, group in itertools.groupby(token_ids, lambda token_id: token_id >= timestamp_begin):
            run = list(group)
            if is_timestamp:
                # A run's first timestamp closes the text before it, and its last opens the text after it.
                if texts:
                    texts[-1].end = min(texts[-1].end, to_seconds(run[0]))
                start = to_seconds(run[-1])
                continue
            text = self._model.vocabulary.decode(run)
            if text.strip():
                texts.append(TimedText(text=text, token_ids=run, start=start, end=end))
        return texts

    async def _to_aligned_phrases(
        self, texts: list[TimedText], stats: DecodingStats, item: MediaItem, seek: float, end: float
    ) -> list[Phrase]:
        """Returns each text of a decoding as a phrase of timed words."""
        phrases = [Phrase(split_words(self._model.vocabulary, text.token_ids), stats) for text in texts]
        await self._align_words(all_words(phrases), item, seek, end)
        return phrases

    async def _align_words(self, words: list[TimedText], item: MediaItem, seek: float, end: float) -> None:
        """Sets the words' times from the cross-attention of a second request, whose prompt is their text."""
        text_token_ids = [token_id for word in words for token_id in word.token_ids]
        num_encoder_tokens = max(int((end - seek) / self._seconds_per_encoder_token), 1)
        output = await self._generate(
            self._model.alignment_request(self._request, item, text_token_ids, num_encoder_tokens)
        )
        token_times = [
            min(seek + position * self._seconds_per_encoder_token + _ATTENTION_LEAD_SECONDS, end)
            for position in output.aligned_positions
        ]
        # The alignment is forced to begin at the first encoder token, so that one has no lead.
        token_times[0] = seek
        index = 0
        for word in words:
            word.start = token_times[index]
            word.end = token_times[index + self._count_spoken_tokens(word)]
            index += len(word.token_ids)

    def _count_spoken_tokens(self, word: TimedText) -> int:
        """Counts a word's tokens without its closing punctuation, which aligns with the pause after it."""
        tokens = [self._model.vocabulary.token_name(token_id) for token_id in word.token_ids]
        while len(tokens) > 1 and _PUNCTUATION.fullmatch(tokens[-1]):
            tokens.pop()
        return len(tokens)


def _letters(phrases: list[Phrase]) -> str:
    return "".join(normalize(word.text) for word in all_words(phrases))
