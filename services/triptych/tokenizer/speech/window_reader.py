"""Writes down one window: decodes it, retries a bad decode, and times what was said."""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from triptych.core.prompt import Alignment, MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.internal.v1.decoder_pb2 import GenerateResponse
from triptych.models.speech import WindowPreprocessor
from triptych.tokenizer.job import Job, Media, MediaKeys
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.speech.loudness import Activity, is_steady
from triptych.tokenizer.speech.phrases import (
    Figures,
    Phrase,
    Stretch,
    compression_ratio,
    fit_words,
    split_words,
)
from triptych.tokenizer.speech.transcriber import Task
from triptych.tokenizer.speech.windows import Window
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.threads import on_media_thread
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.transcription_pb2 import TIMESTAMPS_WORDS

# The thresholds and temperatures of Whisper's authors.
_LOOPING_RATIO, _UNLIKELY_LOGPROB, _NO_SPEECH_PROB = 2.4, -1.0, 0.6
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_LONGEST_LEAD_SECONDS, _LEAD_SECONDS = 1.0, 0.2
_ATTENTION_LEAD_SECONDS = 0.08
"""Attention reaches a word before its sound does: the median, for whisper-base on synthetic speech."""
_MISSED_SECONDS = 1.0
"""So much sound after the last timestamp is decoded again."""


@dataclass(frozen=True)
class _Decode:
    token_ids: list[int]
    """The text's, and timestamps."""
    language: str
    figures: Figures

    @property
    def loops(self) -> bool:
        return self.figures.compression_ratio > _LOOPING_RATIO

    @property
    def is_unlikely(self) -> bool:
        return self.figures.avg_logprob < _UNLIKELY_LOGPROB

    @property
    def is_silence(self) -> bool:
        return self.is_unlikely and self.figures.no_speech_prob > _NO_SPEECH_PROB


@dataclass(frozen=True)
class WindowModel:
    preprocessor: WindowPreprocessor
    vocabulary: Vocabulary
    keys: MediaKeys
    context_length: int

    def media(self, samples: Samples) -> Media:
        return Media(self.keys.key(samples.tobytes()), lambda: self.preprocessor.tiles(samples))

    def job(self, task: Task, media: Media, timed: bool) -> Job:
        tokens = self.preprocessor
        opening = tokens.opening(task.language, task.translate, timed, task.context)
        sampling = SamplingParams(
            # The text must fit the context again when it is aligned.
            max_tokens=max(self.context_length - len(opening.prompt_ids) - 3, 1),
            temperature=task.temperature,
            seed=task.seed,
            stop_token_ids=frozenset({tokens.first_control_token}),
            rules=opening.rules,
            logprobs=0,
            timestamps=opening.timestamps,
            watched_token=tokens.no_speech_token,
        )
        return Job(self.prompt(opening.prompt_ids, media), sampling, (media,), {"messages": "prompt"})

    def prompt(self, token_ids: Sequence[int], media: Media) -> Prompt:
        return Prompt(
            tuple(token_ids), (MediaSpan(media.key, 0, self.preprocessor.rows, SpanUse.CROSS_ATTEND),)
        )


class WindowReader:
    def __init__(
        self, model: WindowModel, pipeline: Pipeline, task: Task, window: Window, start: float
    ) -> None:
        """`start` is the time at which the window begins."""
        self._model, self._pipeline, self._task, self._window, self._start = (
            model,
            pipeline,
            task,
            window,
            start,
        )
        self._tokens, self._rate = model.preprocessor, model.preprocessor.sample_rate
        self._row_seconds = self._tokens.window_samples / self._rate / self._tokens.rows
        # Without timestamps, nothing shows that the model has stopped before the end.
        self._timed = bool(task.timestamps) or not window.is_whole
        self._aligned = task.timestamps == TIMESTAMPS_WORDS or window.overlaps_last or window.overlaps_next

    async def read(self) -> list[Phrase]:
        phrases: list[Phrase] = []
        # Given only silence or noise, the model invents words.
        if not (activity := await on_media_thread("listen", self._listen)):
            return phrases
        # Its first timestamp must be early.
        seek = activity.start if activity.start > _LONGEST_LEAD_SECONDS else 0.0
        offset = max(seek - _LEAD_SECONDS, 0)
        while True:
            found, end = await self._read_from(offset, activity)
            phrases += found
            onset = activity.resumption(end, _MISSED_SECONDS)
            rest = end if onset is None else onset - _LEAD_SECONDS
            if rest < offset + _MISSED_SECONDS or activity.seconds_after(max(rest, end)) < _MISSED_SECONDS:
                break
            offset = rest
        stretches = [stretch for phrase in phrases for stretch in phrase.stretches]
        if self._aligned and stretches:
            fit_words(stretches, activity)
        for each in stretches:
            times = (
                (each.start, each.end)
                if self._aligned
                else activity.narrow(each.start, each.end, is_word=False)
            )
            each.start, each.end = (self._start + time for time in times)
        return phrases

    def _listen(self) -> Activity | None:
        samples = self._window.samples
        return None if is_steady(samples, self._rate) else Activity(samples, self._rate)

    async def _read_from(self, offset: float, activity: Activity) -> tuple[list[Phrase], float]:
        """Also gives the time up to which the model has read. Times count from the window's start."""
        samples = self._window.samples[round(offset * self._rate) :]
        media, end = (
            await on_media_thread(None, self._model.media, samples),
            offset + len(samples) / self._rate,
        )
        decode = await self._best_decode(media, self._start + offset)
        if not decode:
            return [], end
        self._task.language = self._task.language or decode.language
        stretches = [each for each in self._split(decode.token_ids, offset, end) if each.start < activity.end]
        reached = stretches[-1].end if stretches else end
        if not (self._aligned and stretches):
            return [Phrase([each], decode.figures) for each in stretches], reached
        phrases = [
            Phrase(split_words(self._model.vocabulary, each.token_ids), decode.figures) for each in stretches
        ]
        await self._time([word for each in phrases for word in each.stretches], media, offset, end)
        return phrases, reached

    async def _best_decode(self, media: Media, start: float) -> _Decode | None:
        """None if nobody speaks."""
        task, decodes = self._task, list[_Decode]()
        for temperature in (task.temperature, *(each for each in _TEMPERATURES if each > task.temperature)):
            attempt = replace(task, temperature=temperature, seed=task.seed ^ len(decodes))
            decodes.append(decode := await self._decode(attempt, media, start))
            # A hot decode is unlikely whatever was said.
            if decodes[0].is_silence:
                return None
            if not (decode.loops or decode.is_unlikely):
                return decode
        return max(decodes, key=lambda each: (not each.loops, each.figures.avg_logprob))

    async def _decode(self, task: Task, media: Media, start: float) -> _Decode:
        output, tokens = await self._run(self._model.job(task, media, self._timed)), self._tokens
        text = [token for token in output.token_ids if token < tokens.first_control_token]
        kept = [
            each
            for each in output.token_ids
            if not tokens.first_control_token <= each < tokens.first_timestamp
        ]
        figures = Figures(
            round(start, 3),
            task.temperature,
            sum(each.chosen for each in output.logprobs) / (len(kept) + 1),
            compression_ratio(self._model.vocabulary.decode(text).strip()),
            math.exp(output.logprobs[0].watched),
        )
        return _Decode(kept, tokens.language_among(output.token_ids), figures)

    def _split(self, token_ids: list[int], offset: float, end: float) -> list[Stretch]:
        """The texts between the timestamps."""
        first, stretches, time = self._tokens.first_timestamp, list[Stretch](), offset
        for are_times, group in itertools.groupby(token_ids, lambda token: token >= first):
            run = list(group)
            if are_times:
                closing, time = (min(offset + (run[at] - first) * self._row_seconds, end) for at in (0, -1))
                if stretches:
                    stretches[-1].end = min(stretches[-1].end, closing)
            elif (text := self._model.vocabulary.decode(run)).strip():
                stretches.append(Stretch(text, run, time, end))
        return stretches

    async def _time(self, words: list[Stretch], media: Media, offset: float, end: float) -> None:
        opening = self._tokens.alignment_opening(self._task.language, self._task.translate)
        text = [token for word in words for token in word.token_ids]
        prompt = self._model.prompt([*opening, *text, self._tokens.first_control_token], media)
        # A position attends to the sound of the token that it predicts.
        alignment = Alignment(len(opening) - 1, max(int((end - offset) / self._row_seconds), 1))
        output = await self._run(Job(replace(prompt, alignment=alignment), SamplingParams(1), (media,)))
        times, index = (
            [
                min(offset + row * self._row_seconds + _ATTENTION_LEAD_SECONDS, end)
                for row in output.aligned_rows
            ],
            0,
        )
        # The path is made to begin at the first row.
        times[0] = offset
        for word in words:
            spoken = len(word.token_ids)
            # Punctuation takes the pause that follows.
            while spoken > 1 and re.fullmatch(
                "[.,!?;:]+", self._model.vocabulary.token_name(word.token_ids[spoken - 1])
            ):
                spoken -= 1
            word.start, word.end = times[index], times[index + spoken]
            index += len(word.token_ids)

    async def _run(self, job: Job) -> GenerateResponse:
        whole = GenerateResponse()
        async with aclosing(self._pipeline.generate(job)) as updates:
            async for update in updates:
                whole.MergeFrom(update)
        return whole
