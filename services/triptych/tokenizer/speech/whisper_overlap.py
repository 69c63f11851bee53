"""Joins the text of two windows that overlap."""

import itertools
from dataclasses import replace

from triptych.tokenizer.speech.transcript import Phrase, TimedText, all_words, normalize

_SAME_WORD_SECONDS = 0.5
"""Equal words in two windows are the same spoken word if their ends are closer than this."""
_DISAGREEMENT_WEIGHT = 4
"""In joining windows, how much more a difference in a word's times costs than distance from the middle."""


def merge_overlap(
    earlier: list[Phrase], later: list[Phrase], start: float, end: float
) -> tuple[list[Phrase], list[Phrase]]:
    """Trims the phrases of two windows that both cover `start` to `end` seconds, so that no word repeats.

    The text changes windows after a word near the middle on which they agree, or else at the middle.
    """
    earlier_words = all_words(earlier)
    later_words = all_words(later)
    middle = (start + end) / 2
    earlier_indices = [index for index, word in enumerate(earlier_words) if word.end > start]
    later_indices = [index for index, word in enumerate(later_words) if word.start < end]

    matches = []
    for earlier_index, later_index in itertools.product(earlier_indices, later_indices):
        earlier_word = earlier_words[earlier_index]
        later_word = later_words[later_index]
        disagreement = abs(earlier_word.end - later_word.end)
        if disagreement < _SAME_WORD_SECONDS and normalize(earlier_word.text) == normalize(later_word.text):
            cost = abs(earlier_word.end - middle) + _DISAGREEMENT_WEIGHT * disagreement
            matches.append((cost, earlier_index, later_index))

    if matches:
        _, earlier_index, later_index = min(matches)
        kept = {*earlier_words[: earlier_index + 1], *later_words[later_index + 1 :]}
    elif not earlier_indices or not later_indices:
        # Only one window has words there, so none can repeat.
        return earlier, later
    else:
        kept = {word for word in earlier_words if (word.start + word.end) / 2 < middle}
        kept |= {word for word in later_words if (word.start + word.end) / 2 >= middle}
    return _keep_words(earlier, kept), _keep_words(later, kept)


def _keep_words(phrases: list[Phrase], kept: set[TimedText]) -> list[Phrase]:
    """Returns the phrases with only the words in `kept`, and without those that this leaves empty."""
    trimmed = []
    for phrase in phrases:
        if words := [word for word in phrase.words if word in kept]:
            trimmed.append(replace(phrase, words=words))
    return trimmed
