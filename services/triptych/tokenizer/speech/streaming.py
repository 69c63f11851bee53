"""Transcribes with a streaming model, such as Voxtral Realtime, that writes one token per step of audio."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from statistics import fmean
from typing import NamedTuple

from triptych.core.errors import StartupError, invalid
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.streams import chain_concurrently
from triptych.core.subtitles import SENTENCE_END
from triptych.models.languages import LANGUAGES, language_code
from triptych.models.processing import MediaItem
from triptych.models.speech import StreamProcessor
from triptych.tokenizer.detokenizer import IncrementalDetokenizer
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.segments import AudioSegment, cut_segments
from triptych.tokenizer.speech.transcriber import Transcriber, TranscriptionRequest
from triptych.tokenizer.speech.transcript import (
    DecodingStats,
    Phrase,
    TimedText,
    compression_ratio,
    split_words,
)
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.transcription_pb2 import TranscribeResponse, TranscriptionConfig

_MAX_PHRASE_SECONDS = 7.0
_MAX_PAUSE_SECONDS = 1.0
"""A longer pause between two words ends a phrase."""
_SECONDS_PER_CHAR = 0.07
"""The speaking rate from which a word's start is estimated, since the model shows only its end."""


class _TimedToken(NamedTuple):
    """A text token, with the time in seconds of the step that wrote it."""

    token_id: int
    time: float
    logprob: float


class StreamingTranscriber(Transcriber):
    """The transcriber of a model that adds audio embeddings at every position. A segment is one request."""

    is_streaming = True

    def __init__(
        self, processor: StreamProcessor, vocabulary: Vocabulary, context_length: int, settings: Settings
    ) -> None:
        super().__init__(processor.sample_rate, settings)
        self._processor = processor
        self._vocabulary = vocabulary
        self._step_seconds = processor.step_samples / self.sample_rate
        num_pad_steps = processor.left_pad_steps + processor.right_pad_steps
        max_steps = max(round(settings.max_segment_seconds / self._step_seconds), 1)
        max_steps = min(max_steps, context_length - num_pad_steps - 1)
        if max_steps < 1:
            raise StartupError(f"--max-model-len must be at least {num_pad_steps + 2} for this model")
        self._max_segment_samples = max_steps * processor.step_samples
        # Every request reserves the longest segment, since its length is not known when it starts.
        self._span = MediaSpan(key="", start=0, length=max_steps + num_pad_steps, use=SpanUse.ADD)

    def parse_config(self, config: TranscriptionConfig) -> TranscriptionRequest:
        if config.translate:
            raise invalid("model", "it cannot translate")
        if config.prompt.strip():
            raise invalid("prompt", "this model takes none")
        # The language is only reported back. The model has no input for it, and writes whichever is spoken.
        language = language_code(config.language)
        if language and language not in LANGUAGES:
            raise invalid("language", f"{language[:40]!r} is not a language's code or English name")
        return TranscriptionRequest.from_config(config, language)

    def prompt_token_ids(self, request: TranscriptionRequest) -> tuple[int, ...]:
        return self._processor.prompt_token_ids

    def clip_request(self, request: TranscriptionRequest, samples: Samples) -> ProcessedRequest:
        segment = AudioSegment(self._processor, start_sample=0)
        segment.append(samples[: self._max_segment_samples])
        segment.append_padding()
        segment.features.extend(segment.extract_new_steps())
        segment.features.close()
        return self._segment_request(request, segment)

    def clip_item(self, samples: Samples) -> MediaItem:
        raise invalid("model", "its encoder takes only streams, so it has no embeddings to give or cache")

    async def _transcribe_chunks(
        self,
        pipeline: Pipeline,
        request: TranscriptionRequest,
        chunks: AsyncIterator[Samples],
        start_seconds: float,
    ) -> AsyncGenerator[TranscribeResponse]:
        segments = cut_segments(chunks, self._processor, self._max_segment_samples)
        transcriptions = (
            self._transcribe_segment(pipeline, request, segment, start_seconds) async for segment in segments
        )
        with self._concurrency_limit.join() as max_concurrency:
            async with aclosing(chain_concurrently(transcriptions, max_concurrency)) as deltas:
                async for delta in deltas:
                    yield delta

    def _segment_request(self, request: TranscriptionRequest, segment: AudioSegment) -> ProcessedRequest:
        """Returns a segment's decoder request. It has no stop token, so only the audio's end finishes it."""
        prompt = Prompt(self._processor.prompt_token_ids, spans=(self._span,))
        sampling = SamplingParams(
            max_tokens=self._span.length - len(prompt.token_ids) + 1,
            temperature=request.temperature,
            seed=request.seed,
            logprobs=0 if request.timestamps else None,
        )
        return ProcessedRequest(prompt, sampling, streaming_features=segment.features)

    async def _transcribe_segment(
        self, pipeline: Pipeline, request: TranscriptionRequest, segment: AudioSegment, start_seconds: float
    ) -> AsyncGenerator[TranscribeResponse]:
        """Yields a segment's text as it is written, and then its timed phrases."""
        detokenizer = IncrementalDetokenizer(self._vocabulary)
        segment_start = start_seconds + segment.start_sample / self.sample_rate
        position = segment_start
        num_steps = 0
        timed_tokens: list[_TimedToken] = []
        async with aclosing(pipeline.generate(self._segment_request(request, segment))) as outputs:
            async for output in outputs:
                text_token_ids = []
                for index, token_id in enumerate(output.token_ids):
                    num_steps += 1
                    segment_seconds = segment.num_samples / self.sample_rate
                    position = segment_start + min(num_steps * self._step_seconds, segment_seconds)
                    if self._vocabulary.is_special(token_id):
                        continue
                    text_token_ids.append(token_id)
                    if request.timestamps:
                        timed_tokens.append(_TimedToken(token_id, position, output.logprobs[index].chosen))
                if text_token_ids:
                    text = "".join(map(detokenizer.push, text_token_ids))
                    yield TranscribeResponse(text=text, token_ids=text_token_ids, position_seconds=position)
        phrases = self._group_into_phrases(request, timed_tokens, segment_start)
        yield TranscribeResponse(
            text=detokenizer.flush(),
            segments=[phrase.to_proto(request.word_timestamps) for phrase in phrases],
            position_seconds=position,
        )

    def _group_into_phrases(
        self, request: TranscriptionRequest, tokens: list[_TimedToken], segment_start: float
    ) -> list[Phrase]:
        """Times a segment's words, and groups them into phrases at sentence ends and pauses."""
        if not tokens:
            return []
        token_ids = [token.token_id for token in tokens]
        stats = DecodingStats(
            window_start_seconds=round(segment_start, 3),
            temperature=request.temperature,
            avg_logprob=fmean(token.logprob for token in tokens),
            compression_ratio=compression_ratio(self._vocabulary.decode(token_ids).strip()),
            language=request.language,
        )
        phrases: list[Phrase] = []
        previous_end = segment_start
        index = 0
        for word in split_words(self._vocabulary, token_ids):
            # The model begins to write a word once all of it has been spoken.
            word.end = tokens[index].time
            word.start = max(previous_end, word.end - _SECONDS_PER_CHAR * len(word.text))
            if not phrases or _begins_new_phrase(word, phrases[-1]):
                phrases.append(Phrase([], stats))
            phrases[-1].words.append(word)
            previous_end = word.end
            index += len(word.token_ids)
        return phrases


def _begins_new_phrase(word: TimedText, phrase: Phrase) -> bool:
    """Returns whether `phrase` ends before `word`, at a sentence's end, a pause or its maximum length."""
    previous = phrase.words[-1]
    if SENTENCE_END.search(previous.text) or word.start - previous.end > _MAX_PAUSE_SECONDS:
        return True
    return word.end - phrase.words[0].start > _MAX_PHRASE_SECONDS
