"""How far a transcript is from what was said."""

import difflib
import re

import numpy as np


def words_of(text):
    return re.findall(
        r"\w+", text.lower().replace("neighbor", "neighbour").replace("every body", "everybody")
    )


def word_errors(said, written):
    """Substitutions, deletions and insertions."""
    written = words_of(written)
    line = list(range(len(written) + 1))
    for word in words_of(said):
        above, line = line, [line[0] + 1]
        for index, other in enumerate(written):
            line.append(min(above[index] + (word != other), above[index + 1] + 1, line[-1] + 1))
    return line[-1]


def time_errors(known, found):
    """For the starts and ends of the words that were written correctly. Both are (word, start, end)."""
    names = (["".join(words_of(word)) for word, _, _ in each] for each in (known, found))
    pairs = [
        (known[block.a + index], found[block.b + index])
        for block in difflib.SequenceMatcher(None, *names, autojunk=False).get_matching_blocks()
        for index in range(block.size)
    ]
    return np.array(
        [abs(true[at] - given[at]) for true, given in pairs for at in (1, 2) if true[at] is not None]
    )
