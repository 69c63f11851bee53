"""Measures how far a transcript and its word timestamps are from a reference."""

import difflib
import re

import numpy as np


def normalized_words(text):
    """Returns the lower-case words of `text`, without punctuation and with spelling variants unified."""
    text = text.lower()
    text = text.replace("neighbor", "neighbour")
    text = text.replace("every body", "everybody")
    return re.findall(r"\w+", text)


def count_word_errors(reference, hypothesis):
    """Returns the edit distance in words between two texts: substitutions, deletions and insertions."""
    hypothesis_words = normalized_words(hypothesis)
    distances = list(range(len(hypothesis_words) + 1))
    for reference_word in normalized_words(reference):
        previous = distances
        distances = [previous[0] + 1]
        for index, hypothesis_word in enumerate(hypothesis_words):
            substitution = previous[index] + (reference_word != hypothesis_word)
            deletion = previous[index + 1] + 1
            insertion = distances[index] + 1
            distances.append(min(substitution, deletion, insertion))
    return distances[-1]


def timestamp_errors(reference, hypothesis):
    """Returns the absolute errors, in seconds, of the start and end of each correctly transcribed word.

    `reference` lists (word, start, end), with None for a time that is unknown. `hypothesis` is the `words`
    field of a `verbose_json` transcription.
    """
    reference_words = ["".join(normalized_words(word)) for word, _, _ in reference]
    hypothesis_words = ["".join(normalized_words(word.word)) for word in hypothesis]
    matcher = difflib.SequenceMatcher(None, reference_words, hypothesis_words, autojunk=False)
    errors = []
    for match in matcher.get_matching_blocks():
        for offset in range(match.size):
            _, start, end = reference[match.a + offset]
            word = hypothesis[match.b + offset]
            if start is not None:
                errors.append(abs(start - word.start))
            if end is not None:
                errors.append(abs(end - word.end))
    return np.array(errors)
