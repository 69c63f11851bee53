"""Cuts a stream of samples at its pauses: into windows that may overlap, or clips that never do."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from triptych.tokenizer.media.samples import NO_SAMPLES, Samples
from triptych.tokenizer.speech.voice_activity import frame_energies, samples_per_frame

_SHORT_PAUSE_FRAMES = 10
_LONG_PAUSE_FRAMES = 30
_PAUSE_ENERGY_RATIO = 0.003
"""A pause's energy is at most this fraction of its window's mean."""
_OVERLAP_DIVISOR = 5
"""Where there is no pause, two windows overlap by up to a fifth of their length."""
_OVERLAP_SEARCH_FRAMES = 50
"""The later of two overlapping windows begins at the quietest of this many frames."""


@dataclass(frozen=True)
class Window:
    """Up to 30 s of audio, which a model transcribes at once."""

    start_sample: int
    samples: Samples
    overlaps_previous: bool = False
    overlaps_next: bool = False
    is_whole_audio: bool = False


def cut_windows(chunks: AsyncIterator[Samples], sample_rate: int, max_samples: int) -> AsyncIterator[Window]:
    """Yields windows of up to `max_samples` that end in pauses, or that overlap where there is no pause."""
    return _cut(chunks, sample_rate, max_samples, _find_cut)


def cut_clips(chunks: AsyncIterator[Samples], sample_rate: int, max_samples: int) -> AsyncIterator[Window]:
    """Yields windows of up to `max_samples` that never overlap, since untimed texts cannot be joined."""
    return _cut(chunks, sample_rate, max_samples, _find_quietest_cut)


async def _cut(
    chunks: AsyncIterator[Samples],
    sample_rate: int,
    max_samples: int,
    find_cut: Callable[[Samples, int], tuple[int, int]],
) -> AsyncIterator[Window]:
    pending = [NO_SAMPLES]
    num_pending = 0
    start_sample = 0
    overlaps_previous = False
    async for chunk in chunks:
        pending.append(chunk)
        num_pending += len(chunk)
        while num_pending > max_samples:
            samples = np.concatenate(pending)
            end, next_start = find_cut(samples[:max_samples], sample_rate)
            overlaps_next = next_start < end
            yield Window(
                start_sample, samples[:end], overlaps_previous=overlaps_previous, overlaps_next=overlaps_next
            )
            pending = [samples[next_start:]]
            num_pending -= next_start
            start_sample += next_start
            overlaps_previous = overlaps_next
    if num_pending:
        samples = np.concatenate(pending)
        yield Window(
            start_sample, samples, overlaps_previous=overlaps_previous, is_whole_audio=start_sample == 0
        )


def _find_cut(samples: Samples, sample_rate: int) -> tuple[int, int]:
    """Returns the sample at which to end this full window, and the sample at which to begin the next."""
    energies = frame_energies(samples, sample_rate)
    num_frames = len(energies)
    frame_size = samples_per_frame(sample_rate)
    candidates = np.arange(num_frames * 3 // 5, num_frames - _SHORT_PAUSE_FRAMES)
    short_average = _moving_average(energies, _SHORT_PAUSE_FRAMES)
    is_pause = short_average[candidates] <= _PAUSE_ENERGY_RATIO * energies.mean()
    # Reversed, so that the latest wins a tie.
    pauses = candidates[is_pause][::-1]
    if len(pauses):
        # The longest pause is the most likely end of a sentence.
        long_average = _moving_average(energies, _LONG_PAUSE_FRAMES)
        cut = int(pauses[long_average[pauses].argmin()]) * frame_size
        return cut, cut
    earliest = num_frames - num_frames // _OVERLAP_DIVISOR
    quietest = earliest + int(energies[earliest : earliest + _OVERLAP_SEARCH_FRAMES].argmin())
    return len(samples), quietest * frame_size


def _find_quietest_cut(samples: Samples, sample_rate: int) -> tuple[int, int]:
    """Like `_find_cut`, but takes the best pause in the last two thirds, however poor it is."""
    energies = frame_energies(samples, sample_rate)
    # The long average prefers the end of a sentence, and the short one keeps the cut out of a word.
    loudness = _moving_average(energies, _LONG_PAUSE_FRAMES) + _moving_average(energies, _SHORT_PAUSE_FRAMES)
    # Latest first, so that the latest wins a tie. Nearer the end, the long average takes in padding.
    candidates = np.arange(len(energies) - _LONG_PAUSE_FRAMES // 2, len(energies) // 3, -1)
    cut = int(candidates[loudness[candidates].argmin()]) * samples_per_frame(sample_rate)
    return cut, cut


def _moving_average(values: NDArray[np.float32], size: int) -> NDArray[np.floating]:
    return np.convolve(values, np.ones(size) / size, "same")
