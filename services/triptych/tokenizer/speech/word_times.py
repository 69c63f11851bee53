"""Estimates when each word of a clip was spoken, for a model that gives only the text."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from triptych.tokenizer.speech.transcript import TimedText
from triptych.tokenizer.speech.voice_activity import FRAME_SECONDS, VoiceActivity

_MIN_PAUSE_FRAMES = 10
_PUNCTUATION_REACH_FRAMES = 40
"""A pause is put after punctuation rather than at the nearest word's end, if that is this much further."""
_ENDS_WITH_PUNCTUATION = re.compile(r"\W$")


def estimate_word_times(words: Sequence[TimedText], activity: VoiceActivity, start_seconds: float) -> None:
    """Shares a clip's speech among its words by their lengths, so that each pause falls between two words."""
    frames = activity.voiced_frames
    # A Chinese character has three bytes, and takes about as long to say as three letters.
    lengths = [1 + len(re.sub(r"\W", "", word.text).encode()) for word in words]
    boundaries = np.cumsum([0, *lengths]) * len(frames) / sum(lengths)
    boundaries = np.rint(_move_to_pauses(boundaries, words, frames)).astype(int)
    for word, first, end in zip(words, boundaries[:-1], boundaries[1:], strict=True):
        if first < end:
            word.start = start_seconds + float(frames[first]) * FRAME_SECONDS
        word.end = start_seconds + float(frames[end - 1] + 1 if end else frames[0]) * FRAME_SECONDS
        if first == end:
            word.start = word.end


def _move_to_pauses(
    boundaries: NDArray[np.float64], words: Sequence[TimedText], frames: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Moves a boundary between words to each pause, and the others along. They are indices into `frames`."""
    follows_punctuation = np.array([False, *(bool(_ENDS_WITH_PUNCTUATION.search(w.text)) for w in words)])
    indices = [0]
    positions = [0]
    for pause in np.flatnonzero(np.diff(frames) > _MIN_PAUSE_FRAMES) + 1:
        costs = np.abs(boundaries - pause) - _PUNCTUATION_REACH_FRAMES * follows_punctuation
        # The last boundary is the clip's end, which no pause follows.
        index = int(costs[:-1].argmin())
        if index > indices[-1]:
            indices.append(index)
            positions.append(int(pause))
    moved: NDArray[np.float64] = np.interp(boundaries, boundaries[[*indices, -1]], [*positions, len(frames)])
    return moved
