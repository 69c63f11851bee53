"""An audio file to mono samples at the model's rate, and those to windows that the model can take."""

import io
from collections.abc import Iterator

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from triptych.core.errors import invalid
from triptych.core.limits import MAX_AUDIO_SECONDS

Samples = NDArray[np.float32]
_BLOCK_VALUES = 1 << 20
_LOWEST_RATE = 1000
_SILENCE = 1e-4
"""Three steps of 16-bit audio."""


def read_audio(data: bytes, sample_rate: int, param: str) -> Samples:
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            samples = np.concatenate(list(_mono_blocks(file, sample_rate, param)))
    except soundfile.LibsndfileError as error:
        formats = "WAV, FLAC, MP3, Ogg, AIFF"
        raise invalid(param, f"cannot read this as a recording ({formats}): {error.error_string}") from None
    if not len(samples):
        raise invalid(param, "the recording has no samples")
    if not np.isfinite(samples).all():
        raise invalid(param, "the recording has samples that are not finite numbers")
    return samples


def _mono_blocks(file: soundfile.SoundFile, sample_rate: int, param: str) -> Iterator[Samples]:
    """A block at a time, since a header's length may be false and a small file may unpack to a great deal."""
    if file.samplerate < _LOWEST_RATE:
        raise invalid(param, f"the recording's sample rate is {file.samplerate} Hz, too low for speech")
    resampler = (
        soxr.ResampleStream(file.samplerate, sample_rate, 1) if file.samplerate != sample_rate else None
    )
    frames, more = 0, True
    while more:
        block = file.read(_BLOCK_VALUES // file.channels, dtype="float32", always_2d=True).mean(axis=1)
        frames, more = frames + len(block), len(block) > 0
        if frames > MAX_AUDIO_SECONDS * file.samplerate:
            raise invalid(param, f"the recording is longer than the limit of {MAX_AUDIO_SECONDS} s")
        yield resampler.resample_chunk(block, last=not more) if resampler else block


def split_at_pauses(samples: Samples, window: int) -> Iterator[Samples]:
    """Windows of at most `window` samples, each cut in the quietest moment of its last third."""
    moment = window // 150
    while len(samples) > window:
        earliest = window - 50 * moment
        loudness = np.square(samples[earliest:window]).reshape(-1, moment).sum(axis=1)
        cut = earliest + int(loudness.argmin()) * moment + moment // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def is_silent(samples: Samples) -> bool:
    return bool(np.abs(samples).max() < _SILENCE)
