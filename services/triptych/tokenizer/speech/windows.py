"""Cuts a stream of samples into windows at its pauses. Where there is none, two windows overlap."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

import numpy as np

from triptych.tokenizer.media.samples import NO_SAMPLES, Samples
from triptych.tokenizer.speech.loudness import energies, frame_samples

_PAUSE_FRAMES, _LONG_PAUSE_FRAMES = 10, 30
_PAUSE_LEVEL = 0.003
"""A pause's energy is under this share of the window's mean."""
_OVERLAP_SHARE = 5


@dataclass(frozen=True)
class Window:
    start: int
    samples: Samples
    overlaps_last: bool = False
    overlaps_next: bool = False
    is_whole: bool = False
    """It is all that there is."""


async def cut_windows(blocks: AsyncIterator[Samples], rate: int, longest: int) -> AsyncIterator[Window]:
    held, count, start, overlaps = [NO_SAMPLES], 0, 0, False
    async for block in blocks:
        held.append(block)
        count += len(block)
        while count > longest:
            samples = np.concatenate(held)
            end, following = _find_cut(samples[:longest], rate)
            yield Window(start, samples[:end], overlaps, following < end)
            held, count = [samples[following:]], count - following
            start, overlaps = start + following, following < end
    if count:
        yield Window(start, np.concatenate(held), overlaps, is_whole=not start)


def _find_cut(samples: Samples, rate: int) -> tuple[int, int]:
    """Where this window ends, and where the next begins."""
    levels, size = energies(samples, rate), frame_samples(rate)
    short, long = (
        np.convolve(levels, np.ones(frames) / frames, "same")
        for frames in (_PAUSE_FRAMES, _LONG_PAUSE_FRAMES)
    )
    late = np.arange(len(levels) * 3 // 5, len(levels) - _PAUSE_FRAMES)
    if len(pauses := late[short[late] <= _PAUSE_LEVEL * levels.mean()][::-1]):
        # The longest pause is the likeliest end of a sentence.
        cut = int(pauses[long[pauses].argmin()]) * size
        return cut, cut
    earliest = len(levels) - len(levels) // _OVERLAP_SHARE
    return len(samples), (earliest + int(levels[earliest:][:50].argmin())) * size
