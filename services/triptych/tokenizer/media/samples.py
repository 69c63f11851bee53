"""Converts decoded or raw audio of any rate and channel count to mono samples at the model's rate."""

import io

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from triptych.core.errors import invalid
from triptych.v1.transcription_pb2 import (
    SAMPLE_ENCODING_ALAW,
    SAMPLE_ENCODING_MULAW,
    LiveAudio,
    SampleEncoding,
)

Samples = NDArray[np.float32]
"""Audio with a full scale of -1 to 1. The shape is [num_samples] unless a docstring gives another."""
NO_SAMPLES: Samples = np.zeros(0, np.float32)

_LIVE_SAMPLE_RATES = range(8000, 192_001)


def _g711_table(subtype: str) -> Samples:
    """Returns the sample that each of the 256 bytes stands for in "ULAW" or "ALAW"."""
    every_byte = io.BytesIO(bytes(range(256)))
    table, _ = soundfile.read(
        every_byte, dtype="float32", format="RAW", subtype=subtype, channels=1, samplerate=8000
    )
    return np.asarray(table)


_G711_TABLES = {SAMPLE_ENCODING_MULAW: _g711_table("ULAW"), SAMPLE_ENCODING_ALAW: _g711_table("ALAW")}


def to_mono(samples: Samples) -> Samples:
    """Averages [num_samples, num_channels] to [num_samples], or takes the loudest channel if they cancel."""
    num_channels = samples.shape[1]
    if num_channels == 1:
        return samples[:, 0]
    mean: Samples = samples.mean(axis=1)
    channel_energies = np.square(samples).sum(axis=0)
    energy_of_sum = np.square(mean).sum() * num_channels**2
    # A channel that is wired backwards cancels its neighbor.
    if energy_of_sum < 0.1 * channel_energies.max():
        return samples[:, channel_energies.argmax()]
    return mean


class Resampler:
    """A streaming resampler to `target_rate` Hz. The source rate may change, as in concatenated files."""

    def __init__(self, target_rate: int) -> None:
        self._target_rate = target_rate
        self._source_rate = target_rate
        self._stream: soxr.ResampleStream | None = None

    def push(self, samples: Samples, source_rate: int) -> Samples:
        """Adds samples at `source_rate` Hz, and returns the output that is ready."""
        tail = NO_SAMPLES if source_rate == self._source_rate else self.flush()
        if source_rate != self._target_rate:
            self._source_rate = source_rate
            if self._stream is None:
                self._stream = soxr.ResampleStream(source_rate, self._target_rate, 1)
            samples = self._stream.resample_chunk(np.ascontiguousarray(samples))
        return np.concatenate([tail, samples])

    def flush(self) -> Samples:
        """Returns the output that the filter still holds, and resets it."""
        if self._stream is None:
            return NO_SAMPLES
        tail: Samples = self._stream.resample_chunk(NO_SAMPLES, last=True)
        self._stream = None
        return tail


class PcmDecoder:
    """Decodes a live session's raw 16-bit PCM or G.711 bytes to samples at `target_rate` Hz."""

    def __init__(self, config: LiveAudio, target_rate: int) -> None:
        if config.sample_rate not in _LIVE_SAMPLE_RATES:
            raise invalid("sample_rate", f"must be from 8000 to 192000, not {config.sample_rate}")
        if config.encoding not in SampleEncoding.values():
            raise invalid("encoding", f"{config.encoding} is unknown")
        self._g711_table = _G711_TABLES.get(config.encoding)
        self._source_rate = config.sample_rate
        self._resampler = Resampler(target_rate)
        self._leftover_byte = b""

    def push(self, data: bytes) -> Samples:
        """Adds bytes, which may end within a sample, and returns the samples that are ready."""
        if self._g711_table is not None:
            samples = self._g711_table[np.frombuffer(data, np.uint8)]
        else:
            data = self._leftover_byte + data
            num_samples = len(data) // 2
            self._leftover_byte = data[2 * num_samples :]
            samples = np.frombuffer(data, "<i2", num_samples).astype(np.float32) / np.float32(32768)
        return self._resampler.push(samples, self._source_rate)

    def flush(self) -> Samples:
        """Returns the remaining samples, and drops any incomplete one."""
        self._leftover_byte = b""
        return self._resampler.flush()
