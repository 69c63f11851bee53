"""Where audio is loud, and where it is speech, in frames of 20 ms."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triptych.tokenizer.media.samples import NO_SAMPLES, Samples

FRAME_SECONDS = 0.02

_SILENCE_ENERGY = 1e-9
"""The energy of the least significant bit of 16-bit audio."""
_NOISE_FLOOR_FRAMES = 150
_MAX_GAP_FRAMES = 12
"""Loud frames that are further apart than this have a pause between them."""
_MIN_SPEECH_FRAMES = 25
"""A shorter run of loud frames at a phrase's edge may belong to the neighboring phrase."""
_MIN_STATIONARY_INTERVALS = 5
# A run of speech is frames above the lower probability, of which a few are above the higher.
_POSSIBLE_SPEECH_PROBABILITY = 0.25
_SPEECH_PROBABILITY = 0.5
_MIN_RUN_FRAMES = 4
_MAX_UNDETECTED_SECONDS = 1.0
"""In timing text, loud frames count as speech if they are in a shorter gap of the detected speech."""
_SPEECH_MARGIN_SECONDS = 0.25


class TimeRange(NamedTuple):
    """A stretch of audio, in seconds."""

    start: float
    end: float


def samples_per_frame(sample_rate: int) -> int:
    return round(sample_rate * FRAME_SECONDS)


def frame_energies(samples: Samples, sample_rate: int) -> NDArray[np.float32]:
    """Returns the variance of each whole frame, [num_frames]."""
    frames = _split_evenly(samples, samples_per_frame(sample_rate))
    return frames.var(axis=1) if len(frames) else NO_SAMPLES


def _split_evenly(samples: Samples, size: int) -> Samples:
    """Reshapes samples to [count, size], and drops those that are left over."""
    return samples[: len(samples) // size * size].reshape(-1, size)


def is_stationary(samples: Samples, sample_rate: int) -> bool:
    """Returns whether audio is only silence, hiss or hum. In speech, some frequency band rises and falls."""
    interval_samples = sample_rate // 10
    if len(samples) < interval_samples or frame_energies(samples, sample_rate).max() < _SILENCE_ENERGY:
        return True
    intervals = _split_evenly(samples, interval_samples)
    energies = intervals.var(axis=1)
    is_audible = energies > 1e-4 * energies.max()
    # An interval counts only if both its neighbors are audible too, which leaves out a sound's start and end.
    is_inside_sound = np.convolve(is_audible, np.ones(3))[1:-1] == 3
    if is_inside_sound.sum() < _MIN_STATIONARY_INTERVALS:
        return False
    intervals = intervals[is_inside_sound]
    spectra = np.fft.rfft((intervals - intervals.mean()) * np.hanning(interval_samples))
    power = np.square(np.abs(spectra))
    # Bins are 10 Hz wide, so these are eight bands of 500 Hz from 200 Hz up.
    band_power = power[:, 20:420].reshape(len(intervals), 8, -1).sum(axis=2)
    band_power = band_power + 1e-5 * power.sum(axis=1).max()
    return bool((band_power.max(axis=0) < 4 * np.median(band_power, axis=0)).all())


class VoiceActivity:
    """The frames of some audio that are louder than its noise, and those in which speech is detected.

    `speech_probabilities` has a value for each frame. Times are in seconds from the audio's start.
    """

    def __init__(self, samples: Samples, sample_rate: int, speech_probabilities: NDArray[np.float32]) -> None:
        energies = frame_energies(samples, sample_rate)
        self.energies = energies
        """The variance of each frame."""
        noise = float(np.percentile(energies, 10))
        peak = float(energies.max())
        # Three times the noise, but from 20 to 60 dB below the peak.
        threshold = max(min(3 * noise, peak / 100), peak / 1e6)
        self._loud_frames = np.flatnonzero(energies >= threshold)
        self.start: float = self._loud_frames[0] * FRAME_SECONDS
        """The time at which the first sound begins."""
        self.end: float = (self._loud_frames[-1] + 1) * FRAME_SECONDS
        """The time at which the last sound ends."""
        self._speech_probabilities = speech_probabilities[: len(energies)]
        self._speech_frames = np.flatnonzero(self._speech_probabilities >= _SPEECH_PROBABILITY)
        self._spoken_frames = self._find_spoken_frames()

    @property
    def voiced_frames(self) -> NDArray[np.intp]:
        """The ascending indices of the frames with speech or, if none is detected, with sound."""
        return self._spoken_frames if len(self._spoken_frames) else self._loud_frames

    def loud_seconds(self, start: float, end: float) -> float:
        """Returns the total duration of the loud frames between two times."""
        return len(_between(self._loud_frames, start, end)) * FRAME_SECONDS

    def speech_seconds(self, start: float, end: float) -> float:
        """Returns the total duration of the detected speech between two times."""
        return len(_between(self._speech_frames, start, end)) * FRAME_SECONDS

    def speech_runs(self, min_pause_seconds: float) -> list[TimeRange]:
        """Returns the stretches of detected speech between pauses of at least `min_pause_seconds`."""
        probabilities = self._speech_probabilities
        frames = np.flatnonzero(probabilities >= _POSSIBLE_SPEECH_PROBABILITY)
        runs = np.split(frames, np.flatnonzero(np.diff(frames) * FRAME_SECONDS > min_pause_seconds) + 1)
        return [
            TimeRange(int(run[0]) * FRAME_SECONDS, int(run[-1] + 1) * FRAME_SECONDS)
            for run in runs
            if (probabilities[run] >= _SPEECH_PROBABILITY).sum() >= _MIN_RUN_FRAMES
        ]

    def _find_spoken_frames(self) -> NDArray[np.intp]:
        """Returns the loud frames in and around the detected speech."""
        frames = [self._loud_frames[:0]]
        for start, end in self.speech_runs(_MAX_UNDETECTED_SECONDS):
            start = 0 if start - self.start < _MAX_UNDETECTED_SECONDS else start - _SPEECH_MARGIN_SECONDS
            end = self.end if self.end - end < _MAX_UNDETECTED_SECONDS else end + _SPEECH_MARGIN_SECONDS
            frames.append(_between(self._loud_frames, start, end))
        return np.concatenate(frames)

    def end_of_nearest_pause(self, time: float, max_distance: float) -> float | None:
        """Returns where sound resumes after the pause nearest to `time`, or None if none is near enough."""
        gaps = np.flatnonzero(np.diff(self._loud_frames) > _MAX_GAP_FRAMES)
        if not len(gaps):
            return None
        pause_starts = self._loud_frames[gaps] * FRAME_SECONDS
        pause_ends = self._loud_frames[gaps + 1] * FRAME_SECONDS
        distances = np.maximum(pause_starts - time, time - pause_ends)
        return float(pause_ends[distances.argmin()]) if distances.min() < max_distance else None

    def start_of_next_pause(self, time: float) -> float:
        """Returns the end of the sound that is under way at `time`, or `time` itself within a pause."""
        frame = round(time / FRAME_SECONDS)
        frames = np.r_[frame - 1, self._loud_frames[self._loud_frames >= frame]]
        is_before_pause = np.diff(frames, append=np.inf) > _MAX_GAP_FRAMES
        return float(frames[np.argmax(is_before_pause)] + 1) * FRAME_SECONDS

    def trim(self, start: float, end: float, *, is_word: bool) -> tuple[float, float]:
        """Shrinks a word's or a phrase's times to its speech, or if none is detected, to its sound.

        Models count the pauses around speech, and bits of the neighboring speech, as part of it.
        """
        start_frame = round(start / FRAME_SECONDS)
        end_frame = round(end / FRAME_SECONDS)
        frames = _between(self._spoken_frames, start, end)
        if not len(frames):
            frames = _between(self._loud_frames, start, end)
        if not len(frames):
            return start, end
        runs = np.split(frames, np.flatnonzero(np.diff(frames) > _MAX_GAP_FRAMES) + 1)
        if is_word:
            runs = [max(runs, key=len)]
        if len(runs) > 1 and len(runs[0]) < _MIN_SPEECH_FRAMES and start_frame - 1 in self._loud_frames:
            del runs[0]
        if len(runs) > 1 and len(runs[-1]) < _MIN_SPEECH_FRAMES and end_frame in self._loud_frames:
            del runs[-1]
        return float(runs[0][0] * FRAME_SECONDS), float((runs[-1][-1] + 1) * FRAME_SECONDS)


def _between(frames: NDArray[np.intp], start: float, end: float) -> NDArray[np.intp]:
    """Returns those of some ascending frame indices that lie between two times."""
    first, last = np.searchsorted(frames, [round(start / FRAME_SECONDS), round(end / FRAME_SECONDS)])
    return frames[first:last]


class FrameBuffer:
    """Regroups chunks of any size into whole frames."""

    def __init__(self, sample_rate: int) -> None:
        self._frame_size = samples_per_frame(sample_rate)
        self._leftover = NO_SAMPLES

    def push(self, samples: Samples) -> Samples:
        """Adds samples, and returns the frames that are now complete, [num_frames, samples_per_frame]."""
        samples = np.concatenate([self._leftover, samples])
        frames = _split_evenly(samples, self._frame_size)
        self._leftover = samples[frames.size :]
        return frames

    def flush(self) -> Samples:
        """Removes and returns the samples of the incomplete frame."""
        leftover = self._leftover
        self._leftover = NO_SAMPLES
        return leftover


class StreamingVad:
    """Classifies a stream's frames as loud or quiet, against the quietest of its last three seconds.

    `threshold` is from 0 to 1, and a higher one needs louder speech.
    """

    def __init__(self, threshold: float = 0.5) -> None:
        self.num_loud_frames = 0
        """The number of consecutive loud frames up to now."""
        self.num_quiet_frames = 0
        """The number of consecutive quiet frames up to now."""
        self._min_ratio_to_noise = 10 ** (2 * threshold)
        self._min_energy = 10 ** (3 * threshold - 7)
        # The noise floor starts at 0, since taking noise for speech is better than losing the first words.
        self._recent_energies = deque([0.0], maxlen=_NOISE_FLOOR_FRAMES)

    def push(self, frame: Samples) -> None:
        """Classifies the next frame, and updates the two counts."""
        energy = float(frame.var())
        self._recent_energies.append(energy)
        noise = min(self._recent_energies)
        if energy > max(self._min_ratio_to_noise * noise, self._min_energy):
            self.num_loud_frames += 1
            self.num_quiet_frames = 0
        else:
            self.num_loud_frames = 0
            self.num_quiet_frames += 1
