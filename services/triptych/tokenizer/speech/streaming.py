"""Transcribes with a model that writes a token for every step of audio, as it comes."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from statistics import fmean

from triptych.core.errors import StartupError, invalid
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.core.streams import SharedConcurrencyLimit, in_order
from triptych.models.languages import LANGUAGES, language_code
from triptych.models.speech import StreamProcessor
from triptych.tokenizer.answers.detokenizer import Detokenizer
from triptych.tokenizer.job import LiveMedia, Media, ProcessedRequest
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.speech.phrases import Figures, Phrase, Stretch, compression_ratio, split_words
from triptych.tokenizer.speech.segments import Segment, cut_segments
from triptych.tokenizer.speech.transcriber import Task
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.transcription_pb2 import TIMESTAMPS_WORDS, TranscribeResponse, TranscriptionConfig

_SENTENCE_END = re.compile(r"[.?!\u3002\uff1f\uff01]\W*$")
_PHRASE_SECONDS, _PAUSE_SECONDS = 7.0, 1.0
_LETTER_SECONDS = 0.07


class StreamingTranscriber:
    is_streaming = True

    def __init__(
        self,
        preprocessor: StreamProcessor,
        vocabulary: Vocabulary,
        context_length: int,
        segment_seconds: float,
        allowance: SharedConcurrencyLimit,
    ) -> None:
        self._preprocessor, self._vocabulary, self._allowance = preprocessor, vocabulary, allowance
        self.sample_rate = preprocessor.sample_rate
        self._step_seconds, silent = (
            preprocessor.step_samples / self.sample_rate,
            sum(preprocessor.silent_steps),
        )
        self._steps = min(max(round(segment_seconds / self._step_seconds), 1), context_length - silent - 1)
        if self._steps < 1:
            raise StartupError(f"--max-model-len must be at least {silent + 2} for this model")
        self._span = MediaSpan("", 0, self._steps + silent, SpanUse.ADD)

    def task(self, config: TranscriptionConfig) -> Task:
        if config.translate:
            raise invalid("model", "it cannot translate")
        if config.prompt.strip():
            raise invalid("prompt", "this model takes none")
        # It cannot be told the language, and writes whichever it hears.
        language = language_code(config.language)
        if language and language not in LANGUAGES:
            raise invalid("language", f"{language[:40]!r} is not a language's code or English name")
        return Task.of(config, language)

    def job(self, task: Task, samples: Samples) -> ProcessedRequest:
        segment = Segment(self._preprocessor, 0)
        segment.add(samples[: self._steps * self._preprocessor.step_samples])
        segment.pad()
        segment.media.extend(segment.new_tiles())
        segment.media.close()
        return self._job(task, segment.media)

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        return self._preprocessor.prompt_ids

    def media(self, samples: Samples) -> Media:
        raise invalid("model", "its encoder hears streams, so it has no embeddings to give or cache")

    async def pieces(
        self, pipeline: Pipeline, task: Task, blocks: AsyncIterator[Samples], start: float
    ) -> AsyncGenerator[TranscribeResponse]:
        segments = cut_segments(blocks, self._preprocessor, self._steps * self._preprocessor.step_samples)
        writers = (self._write(pipeline, task, each, start) async for each in segments)
        with self._allowance.share() as width:
            async with aclosing(in_order(writers, width)) as pieces:
                async for piece in pieces:
                    yield piece

    def _job(self, task: Task, media: LiveMedia) -> ProcessedRequest:
        prompt = Prompt(self._preprocessor.prompt_ids, (self._span,))
        # It has no stop token: only the audio's end ends a segment.
        sampling = SamplingParams(
            max_tokens=self._span.length - len(prompt.token_ids) + 1,
            temperature=task.temperature,
            seed=task.seed,
            logprobs=0 if task.timestamps else None,
        )
        return ProcessedRequest(prompt, sampling, live=media)

    async def _write(
        self, pipeline: Pipeline, task: Task, segment: Segment, start: float
    ) -> AsyncGenerator[TranscribeResponse]:
        detokenizer, steps = Detokenizer(self._vocabulary), 0
        start += segment.start / self.sample_rate
        position, timed = start, list[tuple[int, float, float]]()
        async with aclosing(pipeline.generate(self._job(task, segment.media))) as updates:
            async for update in updates:
                token_ids = []
                for index, token in enumerate(update.token_ids):
                    steps += 1
                    position = start + min(steps * self._step_seconds, segment.length / self.sample_rate)
                    if not self._vocabulary.is_control(token):
                        token_ids.append(token)
                        timed += [(token, position, update.logprobs[index].chosen)] if task.timestamps else []
                if token_ids:
                    text = "".join(map(detokenizer.push, token_ids))
                    yield TranscribeResponse(text=text, token_ids=token_ids, position_seconds=position)
        with_words = task.timestamps == TIMESTAMPS_WORDS
        segments = [phrase.to_segment(with_words) for phrase in self._phrases(task, timed, start)]
        yield TranscribeResponse(text=detokenizer.flush(), segments=segments, position_seconds=position)

    def _phrases(self, task: Task, timed: list[tuple[int, float, float]], start: float) -> list[Phrase]:
        """From tokens with their times and log-probabilities. A word is written once it has been said."""
        if not timed:
            return []
        token_ids, times, logprobs = zip(*timed, strict=True)
        ratio = compression_ratio(self._vocabulary.decode(token_ids).strip())
        figures = Figures(round(start, 3), task.temperature, fmean(logprobs), ratio)
        phrases, index, last = list[Phrase](), 0, Stretch(".", [], start, start)
        for word in split_words(self._vocabulary, token_ids):
            word.end, index = times[index], index + len(word.token_ids)
            word.start = max(last.end, word.end - _LETTER_SECONDS * len(word.text))
            pauses = _SENTENCE_END.search(last.text) or word.start - last.end > _PAUSE_SECONDS
            if pauses or word.end - phrases[-1].stretches[0].start > _PHRASE_SECONDS:
                phrases.append(Phrase([], figures))
            phrases[-1].stretches.append(last := word)
        return phrases
