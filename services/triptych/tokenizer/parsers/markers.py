"""Finds markers in text that arrives in pieces."""

from collections.abc import Iterable


def split_at_marker(text: str, markers: Iterable[str]) -> tuple[str, str, str]:
    """Returns the text before the first marker, that marker, and the text after it.

    If there is no marker, the second part is "" and the third is an ending that more text could make one.
    """
    markers = tuple(markers)
    found = [(text.index(marker), marker) for marker in markers if marker in text]
    if found:
        _, first_marker = min(found)
        return text.partition(first_marker)
    for start in range(max(len(text) - max(map(len, markers)), 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return text[:start], "", text[start:]
    return text, "", ""
