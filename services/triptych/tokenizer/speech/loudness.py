"""Tells speech from pauses by loudness, in frames of 20 ms."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from triptych.tokenizer.media.samples import NO_SAMPLES, Samples

FRAME_SECONDS = 0.02
_SILENCE = 1e-9
"""The energy of one step of 16-bit audio."""
_NOISE_FRAMES, _GAP_FRAMES, _SCRAP_FRAMES = 150, 12, 25
_FEWEST_STEADY_PIECES = 5


def frame_samples(rate: int) -> int:
    return round(rate * FRAME_SECONDS)


def energies(samples: Samples, rate: int) -> NDArray[np.float32]:
    size = frame_samples(rate)
    whole = samples[: len(samples) // size * size].reshape(-1, size)
    return whole.var(axis=1) if len(whole) else NO_SAMPLES


def is_steady(samples: Samples, rate: int) -> bool:
    """Silence, hiss or hum: no band of frequencies rises and falls, as some always does in speech."""
    size = rate // 10
    if len(samples) < size or energies(samples, rate).max() < _SILENCE:
        return True
    pieces = samples[: len(samples) // size * size].reshape(-1, size)
    levels = pieces.var(axis=1)
    # A sound's own start and end are left out.
    sounding = np.convolve(levels > 1e-4 * levels.max(), np.ones(3))[1:-1] == 3
    if sounding.sum() < _FEWEST_STEADY_PIECES:
        return False
    pieces = pieces[sounding]
    power = np.square(np.abs(np.fft.rfft((pieces - pieces.mean()) * np.hanning(size))))
    bands = power[:, 20:420].reshape(len(pieces), 8, -1).sum(axis=2) + 1e-5 * power.sum(axis=1).max()
    return bool((bands.max(axis=0) < 4 * np.median(bands, axis=0)).all())


class Activity:
    """Where a window is louder than its own noise. Times are in seconds."""

    def __init__(self, samples: Samples, rate: int) -> None:
        levels = energies(samples, rate)
        noise, peak = float(np.percentile(levels, 10)), float(levels.max())
        self._loud = np.flatnonzero(levels >= max(min(3 * noise, peak / 100), peak / 1e6))
        self.start, self.end = (self._loud[[0, -1]] + [0, 1]) * FRAME_SECONDS

    def seconds_after(self, time: float) -> float:
        return float((self._loud >= time / FRAME_SECONDS).sum()) * FRAME_SECONDS

    def resumption(self, time: float, reach: float) -> float | None:
        """Where the sound starts again after the pause that is at `time`, or nearest to it within `reach`."""
        gaps = np.flatnonzero(np.diff(self._loud) > _GAP_FRAMES)
        starts, ends = self._loud[gaps] * FRAME_SECONDS, self._loud[gaps + 1] * FRAME_SECONDS
        distances = np.maximum(starts - time, time - ends)
        return float(ends[distances.argmin()]) if len(gaps) and distances.min() < reach else None

    def next_pause(self, time: float) -> float:
        """The end of the sound that is under way at `time`, or `time` itself within a pause."""
        frames = np.r_[round(time / FRAME_SECONDS) - 1, self._loud[self._loud >= round(time / FRAME_SECONDS)]]
        return float(frames[np.argmax(np.diff(frames, append=np.inf) > _GAP_FRAMES)] + 1) * FRAME_SECONDS

    def narrow(self, start: float, end: float, *, is_word: bool) -> tuple[float, float]:
        """Models count the pauses around speech, and scraps of its neighbours, as part of it."""
        first, last = round(start / FRAME_SECONDS), round(end / FRAME_SECONDS)
        frames = self._loud[(self._loud >= first) & (self._loud < last)]
        if not len(frames):
            return start, end
        runs = np.split(frames, np.flatnonzero(np.diff(frames) > _GAP_FRAMES) + 1)
        if is_word:
            runs = [max(runs, key=len)]
        if len(runs) > 1 and len(runs[0]) < _SCRAP_FRAMES and first - 1 in self._loud:
            del runs[0]
        if len(runs) > 1 and len(runs[-1]) < _SCRAP_FRAMES and last in self._loud:
            del runs[-1]
        return float(runs[0][0] * FRAME_SECONDS), float((runs[-1][-1] + 1) * FRAME_SECONDS)


class Frames:
    """Whole frames of a stream, however it is sliced."""

    def __init__(self, rate: int) -> None:
        self._size, self._rest = frame_samples(rate), NO_SAMPLES

    def push(self, samples: Samples) -> Samples:
        samples = np.concatenate([self._rest, samples])
        whole = len(samples) // self._size * self._size
        self._rest = samples[whole:]
        return samples[:whole].reshape(-1, self._size)

    def flush(self) -> Samples:
        rest, self._rest = self._rest, NO_SAMPLES
        return rest


class Meter:
    """Judges a stream's frames against the quietest of its last three seconds."""

    def __init__(self, threshold: float = 0.5) -> None:
        self.loud_frames = self.quiet_frames = 0
        """In a row, up to now."""
        self._ratio, self._least = 10 ** (2 * threshold), 10 ** (3 * threshold - 7)
        # Taking noise for speech at first is better than losing the first words.
        self._recent = deque([0.0], _NOISE_FRAMES)

    def add(self, frame: Samples) -> None:
        self._recent.append(energy := float(frame.var()))
        loud = energy > max(self._ratio * min(self._recent), self._least)
        self.loud_frames, self.quiet_frames = (
            (self.loud_frames + 1, 0) if loud else (0, self.quiet_frames + 1)
        )
