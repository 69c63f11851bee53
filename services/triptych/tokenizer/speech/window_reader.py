"""Writes down one window, and times what was said."""

import itertools
import re
from dataclasses import replace

from triptych.core.prompt import Alignment
from triptych.core.sampling import SamplingParams
from triptych.tokenizer.job import Media, ProcessedRequest
from triptych.tokenizer.speech.decoding import best_decode, run_whole
from triptych.tokenizer.speech.loudness import Activity, is_steady
from triptych.tokenizer.speech.phrases import (
    Phrase,
    Stretch,
    fit_words,
    split_words,
)
from triptych.tokenizer.speech.transcriber import Task
from triptych.tokenizer.speech.window_model import WindowModel
from triptych.tokenizer.speech.windows import Window
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.threads import run_in_media_pool
from triptych.v1.transcription_pb2 import TIMESTAMPS_WORDS

_LONGEST_LEAD_SECONDS, _LEAD_SECONDS = 1.0, 0.2
_ATTENTION_LEAD_SECONDS = 0.08
"""Attention reaches a word before its sound does: the median, for whisper-base on synthetic speech."""
_MISSED_SECONDS = 1.0
"""So much sound after the last timestamp is decoded again."""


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
        if not (activity := await run_in_media_pool("listen", self._listen)):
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
            await run_in_media_pool(None, self._model.media, samples),
            offset + len(samples) / self._rate,
        )
        decode = await best_decode(
            self._pipeline, self._model, self._task, media, self._start + offset, timed=self._timed
        )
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
        output = await run_whole(
            self._pipeline,
            ProcessedRequest(replace(prompt, alignment=alignment), SamplingParams(1), (media,)),
        )
        times, index = (
            [
                min(offset + row * self._row_seconds + _ATTENTION_LEAD_SECONDS, end)
                for row in output.aligned_positions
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
