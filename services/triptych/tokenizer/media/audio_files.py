"""The audio files of a prompt: their lengths, the limits on them, their cache keys and their decoding."""

import io
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.errors import invalid
from triptych.core.limits import MAX_PROMPT_AUDIO_SAMPLES, audio_preprocess_bytes
from triptych.core.settings import Settings
from triptych.models.processing import AudioAttachment, AudioProcessor, MediaLayout, ProcessorOptions
from triptych.telemetry.traces import span
from triptych.tokenizer.media.audio import MAX_SECONDS_FLAG, AudioReader
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.media.sources import MediaSource, read_source
from triptych.tokenizer.thread_pools import run_in_media_pool

_FEATURE_SECONDS_PER_SAMPLE = 5e-8
"""The estimated CPU time of a log-mel spectrogram."""


class AudioFile(AudioAttachment):
    """An audio file of a prompt, kept as its bytes, since samples are too large to wait in a queue.

    Headers are often wrong about the length, so the file is decoded once to count its samples, and again on
    an encoder cache miss.
    """

    def __init__(
        self, data: bytes, param: str, keys: MediaKeys, processor: AudioProcessor, settings: Settings
    ) -> None:
        self.param = param
        self._data = data
        self._keys = keys
        self._sample_rate = processor.sample_rate
        self._max_seconds = min(processor.max_seconds, MAX_PROMPT_AUDIO_SAMPLES / processor.sample_rate)
        self._limit_name = "the most that this model takes in a conversation"
        if settings.max_audio_seconds < self._max_seconds:
            self._max_seconds = settings.max_audio_seconds
            self._limit_name = MAX_SECONDS_FLAG
        self._num_samples_by_rate: dict[int, int] = {}
        self._decode_seconds = 0.0

    async def measure(self) -> float:
        """Counts the samples in short steps on media threads, and returns the duration in seconds."""
        with span("read audio"):
            reader = await run_in_media_pool(self._open, self._sample_rate)
            num_samples = sum([len(chunk) async for chunk in reader.chunks()])
        self._num_samples_by_rate[self._sample_rate] = num_samples
        self._decode_seconds = reader.cpu_seconds
        return num_samples / self._sample_rate

    def cache_key(self, options: ProcessorOptions) -> str:
        return self._keys.key(self._data, options)

    def count_samples(self, sample_rate: int) -> int:
        if sample_rate not in self._num_samples_by_rate:
            self._num_samples_by_rate[sample_rate] = sum(map(len, self._read_chunks(sample_rate)))
        return self._num_samples_by_rate[sample_rate]

    def decode(self, sample_rate: int) -> Samples:
        with span("read audio"):
            return np.concatenate(list(self._read_chunks(sample_rate)))

    def with_preprocess_costs(self, layout: MediaLayout) -> MediaLayout:
        """Returns the file's layout with estimates of each item's time and memory to preprocess."""
        num_samples = self.count_samples(self._sample_rate)
        seconds = self._decode_seconds + num_samples * _FEATURE_SECONDS_PER_SAMPLE
        num_bytes = audio_preprocess_bytes(num_samples)
        items = [
            replace(item, preprocess_seconds=seconds, preprocess_bytes=num_bytes) for item in layout.items
        ]
        return replace(layout, items=tuple(items))

    def _open(self, sample_rate: int) -> AudioReader:
        return AudioReader(
            io.BytesIO(self._data), sample_rate, self._max_seconds, self.param, self._limit_name
        )

    def _read_chunks(self, sample_rate: int) -> Iterator[Samples]:
        reader = self._open(sample_rate)
        while len(chunk := reader.read()):
            raise_if_cancelled()
            yield chunk


class RequestAudio:
    """The audio files of one request, whose durations count against one limit."""

    def __init__(self, keys: MediaKeys, processor: AudioProcessor, settings: Settings) -> None:
        self._keys = keys
        self._processor = processor
        self._settings = settings
        self._files: dict[str, AudioFile] = {}
        self._seconds = 0.0

    def open(self, source: MediaSource, param: str) -> AudioFile:
        """Returns the file at the path `param` in the request, and reads it from `source` the first time."""
        if param not in self._files:
            data = read_source(source, param)
            self._files[param] = AudioFile(data, param, self._keys, self._processor, self._settings)
        return self._files[param]

    async def measure(self, file: AudioFile) -> None:
        """Runs `AudioFile.measure`. Refuses a file that cannot be read, or makes the request too long."""
        self._seconds += await file.measure()
        limit = self._settings.max_audio_seconds
        if round(self._seconds, 2) > limit:
            problem = f"the request's recordings last more than {limit:g} s in all"
            raise invalid(file.param, f"{problem} ({MAX_SECONDS_FLAG})")
