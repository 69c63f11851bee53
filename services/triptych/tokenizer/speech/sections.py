"""Divides a window into sections that Whisper decodes separately: speech, and long stretches of other sound.

The speech detector only says where to cut. It misses some singing and whispering, so Whisper decodes the
other sound too, and decides whether it is speech.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.speech.speech_detector import SpeechDetector
from triptych.tokenizer.speech.voice_activity import FRAME_SECONDS, TimeRange, VoiceActivity, is_stationary

_MIN_OTHER_SOUND_SECONDS = 2.5
"""A shorter stretch without speech stays with the speech around it."""
_MIN_LOUD_SECONDS = 1.0
"""A stretch with less sound than this is a pause."""
_MARGIN_SECONDS = 0.3
"""The audio that is kept on each side of detected speech."""
_MIN_PAUSE_SECONDS = 0.45
_MAX_CONTINUOUS_PAUSE_SECONDS = 1.5
_QUIET_ENERGY_RATIO = 30
"""Speech with this many times less energy than the loudest is amplified, or Whisper may skip it."""
_UNPAUSED_QUIET_ENERGY_RATIO = 100
"""The same for speech that no pause sets off, of which there must be `_MIN_LOUD_SECONDS`."""
_MIN_PART_SECONDS = 1.5
"""The least speech from which a language can be told."""
_MAX_PARTS = 6


class Section:
    """Consecutive audio that begins `start` seconds into its window. Other times count from its own start."""

    def __init__(
        self,
        samples: Samples,
        sample_rate: int,
        speech_probabilities: NDArray[np.float32],
        start: float = 0.0,
        is_cut_from_other_sound: bool = False,
    ) -> None:
        self.start = start
        self.seconds = len(samples) / sample_rate
        self.is_cut_from_other_sound = is_cut_from_other_sound
        self.activity = VoiceActivity(samples, sample_rate, speech_probabilities)
        self.speech_runs = self.activity.speech_runs(_MIN_PAUSE_SECONDS)
        """The stretches of detected speech between pauses."""
        self._samples = samples
        self._sample_rate = sample_rate
        self._speech_probabilities = speech_probabilities
        self._gains = self._find_gains()
        self._leveled = samples.copy() if self._gains else samples
        for stretch, gain in self._gains.items():
            self._leveled[self._slice(*stretch)] *= gain
        if self._gains:
            self.activity = VoiceActivity(self._leveled, sample_rate, speech_probabilities)

    @property
    def is_continuous(self) -> bool:
        """Whether the section has no long pause, and no speech that is much quieter than the rest."""
        return not self._gains and len(self.activity.speech_runs(_MAX_CONTINUOUS_PAUSE_SECONDS)) <= 1

    def leveled_samples(self, start: float, end: float) -> Samples:
        """Returns the samples between two times, in which quiet speech has been amplified."""
        return self._leveled[self._slice(start, end)]

    def is_stationary(self, start: float, end: float) -> bool:
        """Returns whether there is only silence, hiss, hum or one tone between two times."""
        return is_stationary(self._samples[self._slice(start, end)], self._sample_rate)

    def part(self, start: float, end: float, *, is_cut_from_other_sound: bool = False) -> "Section":
        """Returns the section between two times, which are rounded to frames."""
        start_frame = round(start / FRAME_SECONDS)
        start = start_frame * FRAME_SECONDS
        return Section(
            self._samples[self._slice(start, end)],
            self._sample_rate,
            self._speech_probabilities[start_frame:],
            self.start + start,
            is_cut_from_other_sound or self.is_cut_from_other_sound,
        )

    def split_at_pauses(self) -> list[TimeRange]:
        """Divides the section at its longest pauses, into parts long enough to tell their language."""
        pauses = [(run.end, following.start) for run, following in itertools.pairwise(self.speech_runs)]
        cuts = [0.0, self.seconds]
        for start, end in sorted(pauses, key=lambda pause: pause[0] - pause[1]):
            tried = sorted([*cuts, max((start + end) / 2, end - _MARGIN_SECONDS)])
            shortest = min(itertools.starmap(self.activity.speech_seconds, itertools.pairwise(tried)))
            if shortest >= _MIN_PART_SECONDS and len(cuts) <= _MAX_PARTS:
                cuts = tried
        return [TimeRange(start, end) for start, end in itertools.pairwise(cuts)]

    def _find_gains(self) -> dict[TimeRange, float]:
        """Returns the factor by which to amplify each stretch of speech that is far below the loudest."""
        margin = _MIN_PAUSE_SECONDS / 2
        runs = [TimeRange(max(start - margin, 0), end + margin) for start, end in self.speech_runs]
        loudest = max(map(self._peak_energy, runs), default=0)
        quiet = []
        for run in runs:
            if self._peak_energy(run) < loudest / _QUIET_ENERGY_RATIO:
                quiet.append(run)
                continue
            is_loud = self._energies(run) >= loudest / _UNPAUSED_QUIET_ENERGY_RATIO
            loud_times = run.start + np.flatnonzero(is_loud) * FRAME_SECONDS
            starts = np.r_[run.start, loud_times + margin]
            ends = np.r_[loud_times - margin, run.end]
            for index in np.flatnonzero(ends - starts >= _MIN_LOUD_SECONDS):
                if self.activity.speech_seconds(starts[index], ends[index]) >= _MIN_LOUD_SECONDS:
                    quiet.append(TimeRange(float(starts[index]), float(ends[index])))
        return {each: (loudest / energy) ** 0.5 for each in quiet if (energy := self._peak_energy(each))}

    def _peak_energy(self, stretch: TimeRange) -> float:
        return float(self._energies(stretch).max())

    def _energies(self, stretch: TimeRange) -> NDArray[np.float32]:
        return self.activity.energies[
            round(stretch.start / FRAME_SECONDS) : round(stretch.end / FRAME_SECONDS)
        ]

    def _slice(self, start: float, end: float) -> slice:
        return slice(round(start * self._sample_rate), round(end * self._sample_rate))


def find_sections(samples: Samples, sample_rate: int, detector: SpeechDetector) -> list[Section]:
    """Returns the sections of a window in order. Silence, hiss, hum and a steady tone are left out."""
    if is_stationary(samples, sample_rate):
        return []
    whole = Section(samples, sample_rate, detector.frame_probabilities(samples, sample_rate))
    cuts = {0.0, whole.seconds}
    skipped_starts = set()
    for start, end in _stretches_without_speech(whole):
        if whole.activity.loud_seconds(start, end) < _MIN_LOUD_SECONDS:
            continue
        if whole.is_stationary(start, end):
            # Between speech it does no harm, and a cut would cost a pass of the encoder.
            if start > 0 and end < whole.seconds:
                continue
            skipped_starts.add(start)
        cuts |= {start, end}
    if len(cuts) == 2:
        return [whole]
    ranges = [(start, end) for start, end in itertools.pairwise(sorted(cuts)) if start not in skipped_starts]
    has_other_sound = len(ranges) > 1
    return [whole.part(*each, is_cut_from_other_sound=has_other_sound) for each in ranges]


def _stretches_without_speech(section: Section) -> Sequence[TimeRange]:
    """Returns the long stretches in which the detector finds no speech, less a margin beside the speech."""
    runs = section.activity.speech_runs(_MIN_OTHER_SOUND_SECONDS)
    starts = [0.0, *(run.end + _MARGIN_SECONDS for run in runs)]
    ends = [*(run.start - _MARGIN_SECONDS for run in runs), section.seconds]
    min_seconds = _MIN_OTHER_SOUND_SECONDS - 2 * _MARGIN_SECONDS
    stretches = map(TimeRange, starts, ends)
    return [stretch for stretch in stretches if stretch.end - stretch.start >= min_seconds]
