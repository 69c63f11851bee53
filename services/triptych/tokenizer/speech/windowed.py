"""Transcribes with a model that hears a window at a time. A long recording's windows run side by side."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from triptych.core.errors import invalid
from triptych.core.streams import SharedConcurrencyLimit, in_order
from triptych.tokenizer.job import Media, ProcessedRequest
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.speech.phrases import Phrase, join
from triptych.tokenizer.speech.transcriber import Task
from triptych.tokenizer.speech.window_model import WindowModel
from triptych.tokenizer.speech.window_reader import WindowReader
from triptych.tokenizer.speech.windows import Window, cut_windows
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.v1.transcription_pb2 import TIMESTAMPS_WORDS, TranscribeResponse, TranscriptionConfig

_PROMPT_CHARACTERS = 4096


class WindowedTranscriber:
    is_streaming = False

    def __init__(self, model: WindowModel, allowance: SharedConcurrencyLimit) -> None:
        self._model, self._allowance, self.sample_rate = model, allowance, model.preprocessor.sample_rate

    def task(self, config: TranscriptionConfig) -> Task:
        # With the space, no control token or timestamp can be typed.
        prompt = config.prompt[-_PROMPT_CHARACTERS:].strip().replace("<|", "< |")
        context = self._model.vocabulary.encode_raw(f" {prompt}", add_special=False) if prompt else ()
        return Task.of(
            config, self._model.preprocessor.language(config.language, config.translate), tuple(context)
        )

    def job(self, task: Task, samples: Samples) -> ProcessedRequest:
        return self._model.job(task, self.media(samples), timed=bool(task.timestamps))

    def prompt_ids(self, task: Task) -> tuple[int, ...]:
        return self._model.preprocessor.opening(task.language, task.translate, False, task.context).prompt_ids

    def media(self, samples: Samples) -> Media:
        if len(samples) > (longest := self._model.preprocessor.window_samples):
            raise invalid(
                "audio", f"it lasts longer than the {longest / self.sample_rate:g} s that the tower takes"
            )
        return self._model.media(samples)

    async def pieces(
        self, pipeline: Pipeline, task: Task, blocks: AsyncIterator[Samples], start: float
    ) -> AsyncGenerator[TranscribeResponse]:
        rate = self.sample_rate

        async def read(window: Window) -> AsyncGenerator[tuple[Window, list[Phrase]]]:
            yield (
                window,
                await WindowReader(self._model, pipeline, task, window, start + window.start / rate).read(),
            )

        windows = cut_windows(blocks, rate, self._model.preprocessor.window_samples)
        held, end, said = list[Phrase](), start, start
        with self._allowance.share() as width:
            # The first window with speech settles the language of the rest.
            results = in_order(
                (read(each) async for each in windows), lambda: width() if task.language else 1
            )
            async with aclosing(results):
                async for window, phrases in results:
                    begins = start + window.start / rate
                    done, phrases = (
                        join(held, phrases, begins, end) if window.overlaps_last else ([], phrases)
                    )
                    done, held = (done, phrases) if window.overlaps_next else (done + phrases, [])
                    # Two windows may disagree about the times near their cut.
                    for each in (stretch for phrase in done for stretch in phrase.stretches):
                        each.start = max(each.start, said)
                        each.end = said = max(each.start, each.end)
                    end = begins + len(window.samples) / rate
                    yield _response(task, done, end)


def _response(task: Task, phrases: list[Phrase], position: float) -> TranscribeResponse:
    segments = [phrase.to_segment(task.timestamps == TIMESTAMPS_WORDS) for phrase in phrases]
    return TranscribeResponse(
        text="".join(segment.text for segment in segments),
        token_ids=[token for segment in segments for token in segment.token_ids],
        segments=segments if task.timestamps else None,
        position_seconds=position,
    )
