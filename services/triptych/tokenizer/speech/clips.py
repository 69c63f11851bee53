"""Transcribes with a language model, such as Qwen3-ASR, that is prompted with one clip of audio at a time."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from statistics import fmean

from triptych.core.errors import StartupError, invalid
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.streams import chain_concurrently
from triptych.models.languages import language_code
from triptych.models.processing import AudioAttachment, MediaItem, MediaLayout, ProcessorOptions
from triptych.models.speech import AnswerHeader, AudioClipProcessor
from triptych.tokenizer.chat.prompt_builder import PromptBuilder
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.cutting import Window, cut_clips
from triptych.tokenizer.speech.speech_detector import SpeechDetector
from triptych.tokenizer.speech.transcriber import Transcriber, TranscriptionRequest
from triptych.tokenizer.speech.transcript import (
    UNSPACED_SCRIPT,
    DecodingStats,
    Phrase,
    TimedText,
    compression_ratio,
    decode_pieces,
    join_into_words,
)
from triptych.tokenizer.speech.voice_activity import VoiceActivity, is_stationary
from triptych.tokenizer.speech.word_times import estimate_word_times
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.thread_pools import run_in_media_pool
from triptych.v1.transcription_pb2 import TranscribeResponse, TranscriptionConfig

_MAX_CLIP_SECONDS = 30
_MAX_TIMED_CLIP_SECONDS = 10
"""Clips are shorter if times are wanted, since only the times of the cuts are known."""
_MIN_CLIP_SECONDS = 2
_MAX_CONTEXT_CHARS = 16_384
# A clip's answer may have this many tokens, and this many more for each second. Fast speech in a script that
# takes a token for each letter needs about 20 a second.
_BASE_ANSWER_TOKENS = 32
_ANSWER_TOKENS_PER_SECOND = 30
_LOOP_REPEATS = 20
"""An answer loops once it has the same tokens this many times in a row, as Qwen3-ASR's authors count."""
_LOOP_REPEATS_AT_LIMIT = 3
"""An answer that reaches its token limit loops if it ends with this many."""
_RETRY_TEMPERATURE_STEPS = (0.4, 0.8)


@dataclass(frozen=True)
class _ClipAttachment(AudioAttachment):
    """Samples at the processor's rate, keyed by those samples rather than by their file."""

    samples: Samples
    keys: MediaKeys

    def cache_key(self, options: ProcessorOptions) -> str:
        # Without the extra option, a file of these very bytes would have the same key.
        return self.keys.key(self.samples.tobytes(), {**options, "raw_samples": True})

    def count_samples(self, sample_rate: int) -> int:
        return len(self.samples)

    def decode(self, sample_rate: int) -> Samples:
        return self.samples


@dataclass
class _Answer:
    """The tokens that the model wrote for a clip, with only the first round of any loop at their end."""

    temperature: float
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_looped: bool = False


class ClipTranscriber(Transcriber):
    """The transcriber of a model that writes a header and then a clip's text, without any times."""

    is_streaming = False

    def __init__(
        self,
        processor: AudioClipProcessor,
        prompt_builder: PromptBuilder,
        keys: MediaKeys,
        stop_token_ids: frozenset[int],
        settings: Settings,
    ) -> None:
        super().__init__(processor.sample_rate, settings)
        self._processor = processor
        self._prompt_builder = prompt_builder
        self._vocabulary = prompt_builder.vocabulary
        self._keys = keys
        self._stop_token_ids = stop_token_ids
        self._detector = SpeechDetector()
        if self._max_clip_seconds(TranscriptionRequest()) < _MIN_CLIP_SECONDS:
            raise StartupError(
                f"--max-model-len leaves this model no room for {_MIN_CLIP_SECONDS} s of audio"
            )

    def parse_config(self, config: TranscriptionConfig) -> TranscriptionRequest:
        if config.translate:
            raise invalid(
                "model", "it cannot translate, and writes speech only in the language that is spoken"
            )
        language = language_code(config.language)
        if language and language not in self._processor.languages:
            known = ", ".join(sorted(self._processor.languages))
            raise invalid("language", f"{language[:40]!r} is not one of this model's languages: {known}")
        if len(config.prompt) > _MAX_CONTEXT_CHARS:
            raise invalid("prompt", f"it is longer than the limit of {_MAX_CONTEXT_CHARS} characters")
        request = replace(TranscriptionRequest.from_config(config, language), context=config.prompt.strip())
        if self._max_clip_seconds(request) < _MIN_CLIP_SECONDS:
            context_length = self._prompt_builder.context_length
            raise invalid("prompt", f"it leaves no room for audio in the model's {context_length} tokens")
        return request

    def prompt_token_ids(self, request: TranscriptionRequest) -> tuple[int, ...]:
        return tuple(self._vocabulary.encode_rendered(self._prompt_text(request)))

    def clip_request(self, request: TranscriptionRequest, samples: Samples) -> ProcessedRequest:
        prompt, items = self._prompt_builder.tokenize(
            self._prompt_text(request), ["audio"], [self._layout(samples)]
        )
        seconds = len(samples) / self.sample_rate
        sampling = SamplingParams(
            max_tokens=_BASE_ANSWER_TOKENS + int(_ANSWER_TOKENS_PER_SECOND * seconds),
            temperature=request.temperature,
            seed=request.seed,
            stop_token_ids=self._stop_token_ids,
            logprobs=0 if request.timestamps else None,
        )
        return ProcessedRequest(prompt, sampling, media=items, param_names={"messages": "prompt"})

    def clip_item(self, samples: Samples) -> MediaItem:
        [item] = self._layout(samples).items
        return item

    async def _transcribe_chunks(
        self,
        pipeline: Pipeline,
        request: TranscriptionRequest,
        chunks: AsyncIterator[Samples],
        start_seconds: float,
    ) -> AsyncGenerator[TranscribeResponse]:
        clips = cut_clips(chunks, self.sample_rate, self._max_clip_seconds(request) * self.sample_rate)
        # A copy, since `request.language` is about to be set to the first language that is detected.
        given = replace(request)
        transcriptions = (self._transcribe_clip(pipeline, given, clip, start_seconds) async for clip in clips)
        with self._concurrency_limit.join() as max_concurrency:
            async with aclosing(chain_concurrently(transcriptions, max_concurrency)) as results:
                async for response, language in results:
                    request.language = request.language or language
                    yield response

    def _prompt_text(self, request: TranscriptionRequest) -> str:
        # A summary asks with the detected language, which is always one of the processor's.
        return self._processor.transcription_prompt(
            self._vocabulary.escape(request.context), request.language
        )

    def _layout(self, samples: Samples) -> MediaLayout:
        options = self._processor.resolve_options({}, low_detail=False, num_attachments=1)
        return self._processor.layout(_ClipAttachment(samples, self._keys), options)

    def _max_clip_seconds(self, request: TranscriptionRequest) -> int:
        """Returns the length of the longest clip, which fits the context with its prompt and its answer."""
        num_free_tokens = self._prompt_builder.context_length - len(self.prompt_token_ids(request))
        tokens_per_second = self._processor.tokens_per_second + _ANSWER_TOKENS_PER_SECOND
        seconds = (num_free_tokens - _BASE_ANSWER_TOKENS) // tokens_per_second
        return min(seconds, _MAX_TIMED_CLIP_SECONDS if request.timestamps else _MAX_CLIP_SECONDS)

    async def _transcribe_clip(
        self, pipeline: Pipeline, request: TranscriptionRequest, clip: Window, start_seconds: float
    ) -> AsyncGenerator[tuple[TranscribeResponse, str]]:
        """Yields one result for `chain_concurrently`: the clip's delta, and its language if it has text."""
        clip_start = start_seconds + clip.start_sample / self.sample_rate
        response = TranscribeResponse(position_seconds=clip_start + len(clip.samples) / self.sample_rate)
        phrase = None
        # A model that is told the language cannot answer that nobody speaks, and makes up a text.
        if not await run_in_media_pool(is_stationary, clip.samples, self.sample_rate):
            decoder_request = await run_in_media_pool(self.clip_request, request, clip.samples)
            answer = await _decode_with_retries(pipeline, decoder_request)
            phrase = await run_in_media_pool(self._to_phrase, request, answer, clip.samples, clip_start)
        if phrase:
            segment = phrase.to_proto(request.word_timestamps)
            response.text = segment.text
            response.token_ids.extend(segment.token_ids)
            if request.timestamps:
                response.segments.append(segment)
        yield response, phrase.stats.language if phrase else ""

    def _to_phrase(
        self, request: TranscriptionRequest, answer: _Answer, samples: Samples, clip_start: float
    ) -> Phrase | None:
        """Returns the transcript in a clip's answer, or None if it has none."""
        token_ids = [
            token_id
            for token_id in answer.token_ids
            if token_id not in self._stop_token_ids and not self._vocabulary.is_special(token_id)
        ]
        pieces = decode_pieces(self._vocabulary, token_ids)
        headers = self._processor.find_headers("".join(piece.text for piece in pieces))
        words = join_into_words(_remove_headers(pieces, headers))
        if not words:
            return None
        if not UNSPACED_SCRIPT.match(words[0].text):
            words[0].text = " " + words[0].text
        if request.timestamps:
            probabilities = self._detector.frame_probabilities(samples, self.sample_rate)
            estimate_word_times(words, VoiceActivity(samples, self.sample_rate, probabilities), clip_start)
        stats = DecodingStats(
            window_start_seconds=round(clip_start, 3),
            temperature=answer.temperature,
            avg_logprob=fmean(answer.logprobs or [0]),
            compression_ratio=compression_ratio("".join(word.text for word in words).strip()),
            language=request.language or (headers[0].language if headers else ""),
        )
        return Phrase(words, stats)


def _remove_headers(pieces: Sequence[TimedText], headers: Sequence[AnswerHeader]) -> list[TimedText]:
    """Returns the pieces of an answer without its outer space and its headers, which may end in a piece."""
    text = "".join(piece.text for piece in pieces)
    characters = list(text)
    leading_space = (0, len(text) - len(text.lstrip()))
    trailing_space = (len(text.rstrip()), len(text))
    for start, end in (leading_space, trailing_space, *((header.start, header.end) for header in headers)):
        characters[start:end] = [""] * (end - start)
    for header in headers:
        if any(characters[: header.start]) and any(characters[header.end : header.end + 1]):
            characters[header.end] = " " + characters[header.end]
    kept = []
    start = 0
    for piece in pieces:
        end = start + len(piece.text)
        if remaining := "".join(characters[start:end]):
            kept.append(replace(piece, text=remaining))
        start = end
    return kept


async def _decode_with_retries(pipeline: Pipeline, request: ProcessedRequest) -> _Answer:
    """Decodes a clip, and again at rising temperatures while it loops. If all loop, the first is kept."""
    first = await _decode(pipeline, request)
    if not first.has_looped:
        return first
    for step in _RETRY_TEMPERATURE_STEPS:
        sampling = replace(request.sampling, temperature=request.sampling.temperature + step)
        answer = await _decode(pipeline, replace(request, sampling=sampling))
        if not answer.has_looped:
            return answer
    return first


async def _decode(pipeline: Pipeline, request: ProcessedRequest) -> _Answer:
    """Runs a clip's request, and aborts it as soon as it loops."""
    answer = _Answer(request.sampling.temperature)
    async with aclosing(pipeline.generate(request)) as outputs:
        async for output in outputs:
            answer.logprobs += [logprobs.chosen for logprobs in output.logprobs]
            # Each token is checked, so that the result does not depend on how tokens were batched.
            for token_id in output.token_ids:
                answer.token_ids.append(token_id)
                is_at_limit = len(answer.token_ids) == request.sampling.max_tokens
                end = _find_loop(answer.token_ids, _LOOP_REPEATS_AT_LIMIT if is_at_limit else _LOOP_REPEATS)
                if end:
                    return _Answer(
                        answer.temperature, answer.token_ids[:end], answer.logprobs[:end], has_looped=True
                    )
    return answer


def _find_loop(token_ids: list[int], min_repeats: int) -> int | None:
    """If the tokens end with `min_repeats` rounds of a loop, returns the index at which the first ends."""
    for period in range(1, len(token_ids) // min_repeats + 1):
        end = len(token_ids)
        while end > period and token_ids[end - 1] == token_ids[end - 1 - period]:
            end -= 1
        if len(token_ids) - end >= (min_repeats - 1) * period:
            return end
    return None
