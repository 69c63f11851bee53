"""Frames of any rate and layout, or bare live samples, to one channel at the model's rate."""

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
NO_SAMPLES: Samples = np.zeros(0, np.float32)
_LIVE_RATES = range(8000, 192_001)
_G711 = {
    encoding: soundfile.read(
        io.BytesIO(bytes(range(256))),
        dtype="float32",
        format="RAW",
        subtype=name,
        channels=1,
        samplerate=8000,
    )[0]
    for encoding, name in ((SAMPLE_ENCODING_MULAW, "ULAW"), (SAMPLE_ENCODING_ALAW, "ALAW"))
}


def mix(frames: Samples) -> Samples:
    """[frames, channels] -> [frames]"""
    if frames.shape[1] == 1:
        return frames[:, 0]
    mixed: Samples = frames.mean(axis=1)
    energies = np.square(frames).sum(axis=0)
    # A channel that is wired backwards cancels its neighbour.
    cancels = np.square(mixed).sum() * frames.shape[1] ** 2 < 0.1 * energies.max()
    return frames[:, energies.argmax()] if cancels else mixed


class Resampler:
    """The incoming rate may change, as it does in files that were joined."""

    def __init__(self, rate: int) -> None:
        self._rate = self._source_rate = rate
        self._stream: soxr.ResampleStream | None = None

    def push(self, samples: Samples, rate: int) -> Samples:
        rest = NO_SAMPLES if rate == self._source_rate else self.flush()
        if rate != self._rate:
            self._source_rate, self._stream = rate, self._stream or soxr.ResampleStream(rate, self._rate, 1)
            samples = self._stream.resample_chunk(np.ascontiguousarray(samples))
        return np.concatenate([rest, samples])

    def flush(self) -> Samples:
        stream, self._stream = self._stream, None
        return stream.resample_chunk(NO_SAMPLES, last=True) if stream else NO_SAMPLES


class LiveDecoder:
    def __init__(self, live: LiveAudio, rate: int) -> None:
        if live.sample_rate not in _LIVE_RATES:
            raise invalid("sample_rate", f"must be from 8000 to 192000, not {live.sample_rate}")
        if live.encoding not in SampleEncoding.values():
            raise invalid("encoding", f"{live.encoding} is unknown")
        self._table, self._rate = _G711.get(live.encoding), live.sample_rate
        self._resampler, self._half_sample = Resampler(rate), b""

    def push(self, data: bytes) -> Samples:
        if self._table is not None:
            return self._resampler.push(self._table[np.frombuffer(data, np.uint8)], self._rate)
        data = self._half_sample + data
        self._half_sample = data[len(data) & ~1 :]
        samples = np.frombuffer(data, "<i2", len(data) // 2).astype(np.float32) / np.float32(32768)
        return self._resampler.push(samples, self._rate)

    def flush(self) -> Samples:
        self._half_sample = b""
        return self._resampler.flush()
