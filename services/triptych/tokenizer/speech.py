"""A recording to jobs, one for each window that is not silent."""

from dataclasses import dataclass, replace

from triptych.core.errors import invalid
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.models.family import SpeechPreprocessor
from triptych.tokenizer.defaults import SamplingDefaults
from triptych.tokenizer.job import Job, Media, MediaKeys
from triptych.tokenizer.media.audio import Samples, is_silent, read_audio, split_at_pauses
from triptych.v1.inference_pb2 import SamplingParams


@dataclass(frozen=True)
class Recording:
    seconds: float
    windows: list[Media]


@dataclass(frozen=True)
class Speech:
    preprocessor: SpeechPreprocessor
    defaults: SamplingDefaults
    keys: MediaKeys

    def read(self, data: bytes, param: str = "audio") -> Recording:
        rate = self.preprocessor.sample_rate
        samples = read_audio(data, rate, param)
        windows = split_at_pauses(samples, self.preprocessor.window_samples)
        # Given silence, the model invents words.
        return Recording(
            len(samples) / rate, [self.media(window) for window in windows if not is_silent(window)]
        )

    def read_one_window(self, data: bytes) -> Media:
        rate, window = self.preprocessor.sample_rate, self.preprocessor.window_samples
        samples = read_audio(data, rate, "audio")
        if len(samples) > window:
            raise invalid(
                "audio", f"it lasts {len(samples) / rate:.1f} s, and the tower takes {window / rate:g} s"
            )
        return self.media(samples)

    def media(self, window: Samples) -> Media:
        return Media(self.keys.key(window.tobytes()), lambda: self.preprocessor.tiles(window))

    def task(self, language: str | None, temperature: float) -> Job:
        """A job that lacks only its audio, so that bad options are refused before the upload."""
        task = self.preprocessor.task(language)
        sampling = self.defaults.complete(SamplingParams(temperature=temperature), len(task.prompt_ids))
        return Job(Prompt(task.prompt_ids), replace(sampling, rules=task.rules))

    def job(self, task: Job, window: Media) -> Job:
        span = MediaSpan(window.key, 0, self.preprocessor.rows, SpanUse.CROSS_ATTEND)
        return replace(task, prompt=replace(task.prompt, spans=(span,)), media=(window,))
