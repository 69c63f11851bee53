"""Transcribes one window with Whisper, with temperature fallback and word timestamps."""

import itertools
import math
import re
from contextlib import aclosing
from dataclasses import dataclass, replace

from triptych.core.prompt import Alignment, Prompt
from triptych.core.sampling import SamplingParams
from triptych.internal.v1.decoder_pb2 import GenerateResponse
from triptych.models.processing import MediaItem
from triptych.models.speech import DecoderPrompt, WindowProcessor
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.cutting import Window
from triptych.tokenizer.speech.transcriber import TranscriptionRequest
from triptych.tokenizer.speech.transcript import (
    DecodingStats,
    Phrase,
    TimedText,
    all_words,
    compression_ratio,
    split_words,
)
from triptych.tokenizer.speech.voice_activity import VoiceActivity, is_stationary
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.thread_pools import run_in_media_pool
from triptych.tokenizer.vocabulary import Vocabulary

# The thresholds and temperatures of Whisper's authors.
_COMPRESSION_RATIO_THRESHOLD = 2.4
_LOGPROB_THRESHOLD = -1.0
_NO_SPEECH_THRESHOLD = 0.6
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)

_MAX_LEADING_SILENCE_SECONDS = 1.0
"""Whisper's first timestamp must be early, so a longer silence at a window's start is skipped."""
_SEEK_MARGIN_SECONDS = 0.2
"""The silence that is kept before the sound at which decoding starts."""
_MIN_MISSED_SECONDS = 1.0
"""If this much sound follows the last timestamp, the rest of the window is decoded again."""
_ATTENTION_LEAD_SECONDS = 0.08
"""How early cross-attention reaches a word's sound: the median for whisper-base on synthetic speech."""
_MAX_WORD_EXTENSION_SECONDS = 0.6
_SHORT_WORD_SECONDS = 0.25
_PUNCTUATION = re.compile("[.,!?;:]+")


@dataclass(frozen=True)
class WhisperModel:
    """Builds the items and the decoder requests of a Whisper checkpoint."""

    processor: WindowProcessor
    vocabulary: Vocabulary
    keys: MediaKeys
    context_length: int

    def window_item(self, samples: Samples) -> MediaItem:
        """Returns the item for a window's samples, keyed by those samples rather than by their file."""
        return self.processor.window_item(samples, key=self.keys.key(samples.tobytes()))

    def decoder_prompt(self, request: TranscriptionRequest, *, with_timestamps: bool) -> DecoderPrompt:
        return self.processor.decoder_prompt(
            request.language,
            translate=request.translate,
            with_timestamps=with_timestamps,
            previous_token_ids=request.previous_token_ids,
        )

    def decoding_request(
        self, request: TranscriptionRequest, item: MediaItem, *, with_timestamps: bool
    ) -> ProcessedRequest:
        """Returns the request that decodes the text of a window's item."""
        prompt = self.decoder_prompt(request, with_timestamps=with_timestamps)
        sampling = SamplingParams(
            # The text must fit the context again in `alignment_request`, with its prefix.
            max_tokens=max(self.context_length - len(prompt.token_ids) - 3, 1),
            temperature=request.temperature,
            seed=request.seed,
            stop_token_ids=frozenset({self.processor.eos_token_id}),
            rules=prompt.rules,
            logprobs=0,
            timestamps=prompt.timestamps,
            no_speech_token_id=self.processor.no_speech_token_id,
        )
        return ProcessedRequest(
            prompt=Prompt(prompt.token_ids, spans=(item.to_span(),)),
            sampling=sampling,
            media=(item,),
            param_names={"messages": "prompt"},
        )

    def alignment_request(
        self,
        request: TranscriptionRequest,
        item: MediaItem,
        text_token_ids: list[int],
        num_encoder_tokens: int,
    ) -> ProcessedRequest:
        """Returns the request that aligns a known text with the item's first `num_encoder_tokens` tokens."""
        prefix = self.processor.alignment_prefix(request.language, translate=request.translate)
        prompt = Prompt(
            token_ids=(*prefix, *text_token_ids, self.processor.eos_token_id),
            spans=(item.to_span(),),
            # A position attends to the sound of the token that it predicts.
            alignment=Alignment(start=len(prefix) - 1, num_encoder_tokens=num_encoder_tokens),
        )
        return ProcessedRequest(prompt, SamplingParams(max_tokens=1), media=(item,))


@dataclass(frozen=True)
class _DecodingResult:
    """The output of decoding an item at one temperature."""

    token_ids: list[int]
    """The text and timestamp tokens, without the special tokens."""
    language: str
    stats: DecodingStats

    @property
    def is_repetitive(self) -> bool:
        return self.stats.compression_ratio > _COMPRESSION_RATIO_THRESHOLD

    @property
    def is_unlikely(self) -> bool:
        return self.stats.avg_logprob < _LOGPROB_THRESHOLD

    @property
    def is_silence(self) -> bool:
        return self.is_unlikely and self.stats.no_speech_prob > _NO_SPEECH_THRESHOLD


class WindowTranscription:
    """The work of transcribing one window, which begins `window_start` seconds into the audio.

    Times in the private methods are in seconds from the window's start. `seek` is where a decoding begins.
    """

    def __init__(
        self,
        model: WhisperModel,
        pipeline: Pipeline,
        request: TranscriptionRequest,
        window: Window,
        window_start: float,
    ) -> None:
        self._model = model
        self._processor = model.processor
        self._pipeline = pipeline
        self._request = request
        self._window = window
        self._window_start = window_start
        self._sample_rate = model.processor.sample_rate
        window_seconds = model.processor.window_samples / self._sample_rate
        self._seconds_per_encoder_token = window_seconds / model.processor.num_encoder_tokens
        # Without timestamps, nothing shows that the model has stopped before the window's end.
        self._with_timestamps = bool(request.timestamps) or not window.is_whole_audio
        # Overlapping windows are merged by their words' times.
        self._with_word_times = request.word_timestamps or window.overlaps_previous or window.overlaps_next

    async def run(self) -> list[Phrase]:
        """Returns the window's phrases, timed from the start of the audio. It sets a detected language."""
        activity = await run_in_media_pool(self._detect_voice, span_name="listen")
        if not activity:
            # Given only silence or noise, the model would invent words.
            return []

        phrases: list[Phrase] = []
        seek: float | None = 0.0
        if activity.start > _MAX_LEADING_SILENCE_SECONDS:
            seek = activity.start - _SEEK_MARGIN_SECONDS
        while seek is not None:
            new_phrases, decoded_until = await self._transcribe_from(seek, activity)
            phrases += new_phrases
            seek = _next_seek(seek, decoded_until, activity)

        words = all_words(phrases)
        if not self._with_word_times:
            for word in words:
                word.start, word.end = activity.trim(word.start, word.end, is_word=False)
        elif words:
            _adjust_word_times(words, activity)
        for word in words:
            word.start += self._window_start
            word.end += self._window_start
        return phrases

    def _detect_voice(self) -> VoiceActivity | None:
        """Returns where the window is loud, or None if it holds no speech."""
        if is_stationary(self._window.samples, self._sample_rate):
            return None
        return VoiceActivity(self._window.samples, self._sample_rate)

    async def _transcribe_from(self, seek: float, activity: VoiceActivity) -> tuple[list[Phrase], float]:
        """Decodes the window from `seek` on. Returns the phrases, and the time that the model reached."""
        samples = self._window.samples[round(seek * self._sample_rate) :]
        end = seek + len(samples) / self._sample_rate
        item = await run_in_media_pool(self._model.window_item, samples)
        result = await self._decode_with_fallback(item, seek)
        if not result:
            return [], end
        if not self._request.language:
            self._request.language = result.language

        texts = self._split_at_timestamps(result.token_ids, seek, end)
        texts = [text for text in texts if text.start < activity.end]
        if not texts:
            return [], end
        if self._with_word_times:
            vocabulary = self._model.vocabulary
            phrases = [Phrase(split_words(vocabulary, text.token_ids), result.stats) for text in texts]
            await self._align_words(all_words(phrases), item, seek, end)
        else:
            phrases = [Phrase([text], result.stats) for text in texts]
        return phrases, texts[-1].end

    async def _decode_with_fallback(self, item: MediaItem, seek: float) -> _DecodingResult | None:
        """Decodes at rising temperatures while the text is repetitive or unlikely. None means no speech."""
        request = self._request
        temperatures = [request.temperature]
        temperatures += [value for value in _FALLBACK_TEMPERATURES if value > request.temperature]
        results = []
        for index, temperature in enumerate(temperatures):
            attempt = replace(request, temperature=temperature, seed=request.seed ^ index)
            output = await self._generate(
                self._model.decoding_request(attempt, item, with_timestamps=self._with_timestamps)
            )
            result = self._to_result(output, temperature, seek)
            # Only the first attempt can show silence, since a hotter one is unlikely whatever was said.
            if index == 0 and result.is_silence:
                return None
            if not result.is_repetitive and not result.is_unlikely:
                return result
            results.append(result)
        return max(results, key=lambda result: (not result.is_repetitive, result.stats.avg_logprob))

    async def _generate(self, request: ProcessedRequest) -> GenerateResponse:
        """Runs a request to its end, and returns all its outputs as one message."""
        merged = GenerateResponse()
        async with aclosing(self._pipeline.generate(request)) as outputs:
            async for output in outputs:
                merged.MergeFrom(output)
        return merged

    def _to_result(self, output: GenerateResponse, temperature: float, seek: float) -> _DecodingResult:
        """Drops the special tokens from a decoding's output, and measures its quality."""
        eos_token_id = self._processor.eos_token_id
        special_token_ids = range(eos_token_id, self._processor.timestamp_begin)
        token_ids = [token_id for token_id in output.token_ids if token_id not in special_token_ids]
        text = self._model.vocabulary.decode([token_id for token_id in token_ids if token_id < eos_token_id])
        stats = DecodingStats(
            window_start_seconds=round(self._window_start + seek, 3),
            temperature=temperature,
            avg_logprob=sum(logprobs.chosen for logprobs in output.logprobs) / (len(token_ids) + 1),
            compression_ratio=compression_ratio(text.strip()),
            no_speech_prob=math.exp(output.logprobs[0].no_speech),
        )
        return _DecodingResult(token_ids, self._processor.find_language(output.token_ids), stats)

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


def _next_seek(seek: float, decoded_until: float, activity: VoiceActivity) -> float | None:
    """Returns where to decode again if the model stopped before the speech did, or None if it is done."""
    onset = activity.end_of_nearest_pause(decoded_until, max_distance=_MIN_MISSED_SECONDS)
    next_seek = decoded_until if onset is None else onset - _SEEK_MARGIN_SECONDS
    if next_seek < seek + _MIN_MISSED_SECONDS:
        return None
    if activity.loud_seconds_after(max(next_seek, decoded_until)) < _MIN_MISSED_SECONDS:
        return None
    return next_seek


def _adjust_word_times(words: list[TimedText], activity: VoiceActivity) -> None:
    """Corrects the words' times around pauses, where cross-attention says least."""
    for word in words:
        word.start, word.end = activity.trim(word.start, word.end, is_word=True)

    for previous, word, following in zip(words, words[1:], words[2:], strict=False):
        begins_sentence = not previous.text[-1:].isalnum() and word.text[-1:].isalnum()
        duration = word.end - word.start
        if begins_sentence and duration < _SHORT_WORD_SECONDS < following.start - word.end:
            # The word has been aligned before the pause that it follows, so it moves to after the pause.
            duration = min(duration, (following.end - following.start) / 2)
            word.start = following.start
            word.end = word.start + duration
            following.start = word.end

    next_starts = [word.start for word in words[1:]] + [activity.end]
    for word, next_start in zip(words, next_starts, strict=True):
        # Attention moves on before a word's sound has ended.
        pause_start = activity.start_of_next_pause(word.end)
        word.end = max(word.end, min(pause_start, next_start, word.end + _MAX_WORD_EXTENSION_SECONDS))
