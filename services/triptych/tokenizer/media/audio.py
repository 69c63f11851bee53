"""Decodes an audio file to mono samples a chunk at a time, so that memory does not grow with its length.

libsndfile reads what it can. FFmpeg reads the rest, and is given the file's bytes and nothing else.
"""

import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import IO

import numpy as np
import soundfile

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.errors import invalid
from triptych.tokenizer.media.audio_concatenation import FileSlice, split_concatenated
from triptych.tokenizer.media.audio_ffmpeg import AudioBlock, FFmpegDecoder
from triptych.tokenizer.media.samples import NO_SAMPLES, Resampler, Samples, to_mono
from triptych.tokenizer.thread_pools import run_in_media_pool

MAX_SECONDS_FLAG = "--max-audio-seconds"

_CHUNK_SECONDS = 10
_STEP_CPU_SECONDS = 0.05
"""Decoding gives up its thread after this long, so that others get a turn and a hang-up stops it."""
_OPENING_CPU_SECONDS = 0.5
"""The longest that opening a file reads ahead."""
# Decoding may take this much CPU time at first, and this much more for each second of audio that it gives.
# Ordinary files take less than a tenth of that.
_BASE_CPU_SECONDS = 5.0
_CPU_SECONDS_PER_AUDIO_SECOND = 0.15
_MAX_VALUES = 1 << 32
"""The most samples in a file, over all channels: three hours of eight channels at 48 kHz."""
_MAX_VALUES_PER_READ = 1 << 21
"""The most values, over all channels, to take from libsndfile at once."""
_SAMPLE_RATES = range(1000, 768_001)
_MAX_AMPLITUDE = 1e5
_UNKNOWN_LENGTH = 2**40
"""A sample count from libsndfile that is this large means that the header gives none."""
_CONCATENABLE_SIGNATURES = (b"OggS", b"ID3", b"\xff")
"""Ogg and MP3. libsndfile stops silently where such files were joined, or at its guess of an MP3's length."""


class AudioReader:
    """Reads `file`, which it owns, as mono samples at `sample_rate` Hz. Errors name the request's `param`.

    Like a player, it skips damaged packets, and reads as much as there is of a truncated file.
    `limit_name` tells the caller where `max_seconds` comes from.
    """

    def __init__(
        self,
        file: IO[bytes],
        sample_rate: int,
        max_seconds: float,
        param: str,
        limit_name: str = MAX_SECONDS_FLAG,
    ) -> None:
        self.expected_seconds = 0.0
        """The duration that the header gives, or 0 if it gives none."""
        self.cpu_seconds = 0.0
        """The CPU time that decoding has taken so far."""
        self._max_seconds = max_seconds
        self._limit_name = limit_name
        self._param = param
        self._decoded_seconds = 0.0
        self._chunks = self._resampled_chunks(file, sample_rate)
        self._first_chunk: Samples | None = None
        # Reading ahead refuses a bad file now.
        self._first_chunk = self._step(_OPENING_CPU_SECONDS)

    def read(self) -> Samples:
        """Returns the next chunk, of about ten seconds, or no samples at the end."""
        while (chunk := self._step()) is None:
            raise_if_cancelled()
        return chunk

    def read_seconds(self, seconds: int) -> Samples:
        """Returns enough whole chunks to cover `seconds`, or all that is left."""
        num_chunks = math.ceil(seconds / _CHUNK_SECONDS)
        return np.concatenate([self.read() for _ in range(num_chunks)])

    async def chunks(self) -> AsyncIterator[Samples]:
        """Yields the remaining chunks, which are decoded in short steps on media threads."""
        while True:
            chunk = await run_in_media_pool(self._step)
            if chunk is None:
                continue
            if not len(chunk):
                return
            yield chunk

    def _step(self, max_cpu_seconds: float = _STEP_CPU_SECONDS) -> Samples | None:
        """Returns the next chunk, no samples at the end, or None if the time runs out before either."""
        chunk = self._first_chunk
        self._first_chunk = None
        start = time.thread_time()
        while chunk is None and time.thread_time() - start < max_cpu_seconds:
            chunk = next(self._chunks, NO_SAMPLES)
        self.cpu_seconds += time.thread_time() - start
        if self.cpu_seconds > _BASE_CPU_SECONDS + _CPU_SECONDS_PER_AUDIO_SECOND * self._decoded_seconds:
            raise invalid(self._param, "the file takes too long to decode for the sound that it holds")
        return chunk

    def _resampled_chunks(self, file: IO[bytes], sample_rate: int) -> Iterator[Samples | None]:
        """Downmixes and resamples the audio, and yields it in chunks, with None after each block of work."""
        resampler = Resampler(sample_rate)
        pending: list[Samples] = []
        num_values = 0
        yielded_seconds = 0.0
        for block in self._decode_file(file):
            if block:
                samples, source_rate = block
                if source_rate not in _SAMPLE_RATES:
                    raise invalid(self._param, f"a sample rate of {source_rate} Hz is not one for speech")
                if not np.isfinite(samples).all():
                    raise invalid(self._param, "the recording has samples that are not finite numbers")
                num_values += samples.size
                self._decoded_seconds += len(samples) / source_rate
                self._check_length(self._decoded_seconds, num_values)
                mono = to_mono(samples.clip(-_MAX_AMPLITUDE, _MAX_AMPLITUDE))
                pending.append(resampler.push(mono, source_rate))
            if self._decoded_seconds - yielded_seconds < _CHUNK_SECONDS:
                yield None
                continue
            yield np.concatenate(pending)
            pending = []
            yielded_seconds = self._decoded_seconds
        last_chunk = np.concatenate([*pending, resampler.flush()])
        if len(last_chunk):
            yield last_chunk
        elif not yielded_seconds:
            raise invalid(self._param, "the recording has no samples that can be read")

    def _decode_file(self, file: IO[bytes]) -> Iterator[AudioBlock]:
        """Yields the blocks of each of the files that were joined into this one, and then closes it."""
        with file:
            file_slices = yield from split_concatenated(file)
            for file_slice in file_slices:
                yield from self._decode(file_slice)
                yield None

    def _decode(self, file: "FileSlice") -> Iterator[AudioBlock]:
        """Yields the blocks of one file. FFmpeg resumes wherever libsndfile gives up."""
        num_already_read = 0
        is_concatenable = file.read(4).startswith(_CONCATENABLE_SIGNATURES)
        file.seek(0)
        if not is_concatenable:
            with suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as sound:
                if sound.frames < _UNKNOWN_LENGTH:
                    self.expected_seconds = sound.frames / sound.samplerate
                    self._check_length(self.expected_seconds, sound.frames * sound.channels)
                samples_per_read = min(sound.samplerate, _MAX_VALUES_PER_READ // sound.channels)
                while len(samples := sound.read(samples_per_read, dtype="float32", always_2d=True)):
                    num_already_read += len(samples)
                    yield samples, sound.samplerate
                if num_already_read:
                    return
        decoder = FFmpegDecoder(file, self._param)
        self.expected_seconds = decoder.expected_seconds
        num_to_skip = num_already_read
        for block in decoder.decode():
            yield None
            if not block:
                continue
            samples, source_rate = block
            # One packet can hold hours.
            max_samples = min(_CHUNK_SECONDS * source_rate, _MAX_VALUES_PER_READ // samples.shape[1])
            for start in range(num_to_skip, len(samples), max_samples):
                yield samples[start : start + max_samples], source_rate
            num_to_skip = max(num_to_skip - len(samples), 0)

    def _check_length(self, seconds: float, num_values: int) -> None:
        if seconds > self._max_seconds + 1e-3:
            raise invalid(
                self._param, f"the recording is longer than {self._max_seconds:g} s ({self._limit_name})"
            )
        if num_values > _MAX_VALUES:
            problem = f"the recording has more than {_MAX_VALUES} samples over all its channels"
            raise invalid(self._param, f"{problem}; send it at a lower rate or with fewer channels")
