"""An audio file to mono samples at the model's rate, a block at a time, so that length costs no memory."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import IO

import numpy as np
import soundfile

from triptych.core.errors import invalid
from triptych.tokenizer.media.containers import Container, Part, split_parts
from triptych.tokenizer.media.samples import NO_SAMPLES, Resampler, Samples, mix

_BLOCK_SECONDS, _MAX_BLOCK_VALUES = 10, 1 << 21
_RATES = range(1000, 768_001)
_JOINABLE = (b"OggS", b"ID3", b"\xff")
"""libsndfile stops without a word where such files were joined, or at its guess of an MP3's length."""


class AudioFile:
    """Owns `file`. Like a player, it passes over damaged packets, and reads a file that is cut short."""

    def __init__(self, file: IO[bytes], rate: int, max_seconds: float, param: str) -> None:
        self.expected_seconds = 0.0
        """What the header says, if anything."""
        self._max_seconds, self._param = max_seconds, param
        self._blocks = self._resampled(file, rate)
        self._first = next(self._blocks, None)
        if self._first is None:
            raise invalid(param, "the recording has no samples that can be read")

    def read(self) -> Samples:
        """Empty at the end."""
        first, self._first = self._first, None
        return next(self._blocks, NO_SAMPLES) if first is None else first

    def beginning(self, seconds: int) -> Samples:
        """At least so much, if there is."""
        return np.concatenate([self.read() for _ in range(-(-seconds // _BLOCK_SECONDS))])

    def _resampled(self, file: IO[bytes], rate: int) -> Iterator[Samples]:
        resampler, seconds, held, held_seconds = Resampler(rate), 0.0, [], 0.0
        with file:
            for frames, source_rate in chain.from_iterable(map(self._decoded, split_parts(file))):
                if source_rate not in _RATES:
                    raise invalid(self._param, f"a sample rate of {source_rate} Hz is not one for speech")
                if not np.isfinite(frames).all():
                    raise invalid(self._param, "the recording has samples that are not finite numbers")
                seconds += len(frames) / source_rate
                self._require_length(seconds)
                held.append(resampler.push(mix(frames.clip(-1e5, 1e5)), source_rate))
                if seconds - held_seconds >= _BLOCK_SECONDS:
                    yield np.concatenate(held)
                    held, held_seconds = [], seconds
        if len(rest := np.concatenate([*held, resampler.flush()])):
            yield rest

    def _decoded(self, part: Part) -> Iterator[tuple[Samples, int]]:
        """[frames, channels], and their rate. FFmpeg goes on from wherever libsndfile gives up."""
        done, is_joinable = 0, part.read(4).startswith(_JOINABLE)
        part.seek(0)
        if not is_joinable:
            with suppress(soundfile.LibsndfileError), soundfile.SoundFile(part) as sound:
                if sound.frames < 2**40:
                    self._expect(sound.frames / sound.samplerate)
                count = min(sound.samplerate, _MAX_BLOCK_VALUES // sound.channels)
                while len(frames := sound.read(count, dtype="float32", always_2d=True)):
                    done += len(frames)
                    yield frames, sound.samplerate
                if done:
                    return
        container = Container(part, self._param)
        self.expected_seconds = container.seconds
        for frames, rate in container.frames():
            if len(frames) > done:
                yield frames[done:], rate
            done = max(done - len(frames), 0)

    def _expect(self, seconds: float) -> None:
        self.expected_seconds = seconds
        self._require_length(seconds)

    def _require_length(self, seconds: float) -> None:
        if seconds > self._max_seconds + 1e-3:
            raise invalid(
                self._param, f"the recording is longer than {self._max_seconds:g} s (--max-audio-seconds)"
            )
