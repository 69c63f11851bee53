"""Divides timed words into cues of a few short lines, and formats them as SubRip (srt) or WebVTT (vtt)."""

import html
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from triptych.core.errors import invalid

Format = Literal["srt", "vtt"]

_SRT_MARKUP = re.compile(r"<(?=[/a-zA-Z])|\{|--(?=>)")
"""Matches the start of text that a SubRip player would read as a tag or as a line of timestamps."""
_WORD_JOINER = "\u2060"

_MIN_CUE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 1.5
"""No cue stays on screen through a longer pause."""
_SHORT_PAUSE_SECONDS = 0.3
SENTENCE_END = re.compile(r"[.?!\u2026\u3002\uff1f\uff01\u061f\u0964]\W*$")
_CLAUSE_END = re.compile(r"[,;:\u2014\u3001\uff0c\uff1b\uff1a\u060c]\W*$")

# The costs by which one division of a text is preferred to another. Ending at a sentence's end is free.
_CLAUSE_BREAK_COST = 1
_PAUSE_BREAK_COST = 3
_OTHER_BREAK_COST = 6
_CUE_COST = 4
_LINE_COST = 100
_FULLNESS_COST = 6
"""Multiplies the square of a cue's or line's fullness, which favors equal lengths."""


class TimedWord(Protocol):
    """A word with any leading space, and its times. The gRPC message `Word` is one."""

    text: str
    start_seconds: float
    end_seconds: float


@dataclass(frozen=True)
class CueLimits:
    """The most that one cue may hold. A value out of range raises `InvalidRequest`."""

    max_line_width: int = 42
    """In characters, of which the wide ones of Chinese, Japanese and Korean count twice."""
    max_line_count: int = 2
    max_cue_seconds: float = 7.0

    def __post_init__(self) -> None:
        for name, lowest in (("max_line_width", 2), ("max_line_count", 1), ("max_cue_seconds", 0.5)):
            if not lowest <= getattr(self, name) <= 1000:
                raise invalid(name, f"must be from {lowest} to 1000")


@dataclass
class _Word:
    """A text that is never divided between lines or cues."""

    text: str
    start_seconds: float
    end_seconds: float


class CueWriter:
    """Formats the segments of one transcript, in order, as cues that neither overlap nor are empty."""

    def __init__(self, format: Format, limits: CueLimits) -> None:
        self._format: Format = format
        self._limits = limits
        self._num_cues = 0
        self._previous_end = 0.0

    def format_segment(self, timed_words: Iterable[TimedWord]) -> str:
        """Returns the cues for the words of the next segment."""
        words = _to_words(timed_words, self._limits.max_line_width)
        return "".join(map(self._format_cue, _cheapest_division(words, self._cue_costs)))

    def _format_cue(self, words: Sequence[_Word]) -> str:
        start = max(round(words[0].start_seconds, 3), self._previous_end)
        duration = min(max(words[-1].end_seconds - start, _MIN_CUE_SECONDS), self._limits.max_cue_seconds)
        self._previous_end = round(start + duration, 3)
        self._num_cues += 1
        lines = ["".join(word.text for word in line) for line in _cheapest_division(words, self._line_costs)]
        return format_cue(self._format, self._num_cues, start, self._previous_end, *lines)

    def _cue_costs(self, words: Sequence[_Word]) -> Iterator[float]:
        """Yields the cost of a cue of the first word, of the first two, and so on while they fit."""
        limits = self._limits
        num_lines = 1
        line_width = _width(words[0].text.lstrip())
        total_width = line_width
        for index, word in enumerate(words):
            if index:
                total_width += _width(word.text)
                line_width += _width(word.text)
                if line_width > limits.max_line_width:
                    num_lines += 1
                    line_width = _width(word.text.lstrip())
                is_too_long = word.end_seconds - words[0].start_seconds > limits.max_cue_seconds
                follows_pause = word.start_seconds - words[index - 1].end_seconds > _MAX_PAUSE_SECONDS
                if num_lines > limits.max_line_count or is_too_long or follows_pause:
                    return
            fullness = total_width / (limits.max_line_width * limits.max_line_count)
            yield _CUE_COST + _FULLNESS_COST * fullness**2 + _break_cost(words, index)

    def _line_costs(self, words: Sequence[_Word]) -> Iterator[float]:
        """Yields the cost of a line of the first word, of the first two, and so on while they fit."""
        width = 0
        for index, word in enumerate(words):
            width += _width(word.text if index else word.text.lstrip())
            if index and width > self._limits.max_line_width:
                return
            fullness = width / self._limits.max_line_width
            yield _LINE_COST + _FULLNESS_COST * fullness**2 + _break_cost(words, index)


def _cheapest_division(
    words: Sequence[_Word], group_costs: Callable[[Sequence[_Word]], Iterator[float]]
) -> list[Sequence[_Word]]:
    """Divides words into consecutive groups with the least total cost, by dynamic programming."""
    # For each index: the least cost of the words from there on, and where their first group then ends.
    best = [(math.inf, 0)] * len(words) + [(0.0, 0)]
    for start in reversed(range(len(words))):
        costs = enumerate(group_costs(words[start:]), start + 1)
        best[start] = min((cost + best[end][0], end) for end, cost in costs)
    groups = []
    start = 0
    while start < len(words):
        _, end = best[start]
        groups.append(words[start:end])
        start = end
    return groups


def _break_cost(words: Sequence[_Word], index: int) -> float:
    """Returns the cost of ending a line or a cue after `words[index]`."""
    word = words[index]
    if index + 1 == len(words) or SENTENCE_END.search(word.text):
        return 0
    if _CLAUSE_END.search(word.text):
        return _CLAUSE_BREAK_COST
    if words[index + 1].start_seconds - word.end_seconds >= _SHORT_PAUSE_SECONDS:
        return _PAUSE_BREAK_COST
    return _OTHER_BREAK_COST


def _to_words(timed_words: Iterable[TimedWord], max_width: int) -> list[_Word]:
    """Makes each run of whitespace one leading space, and cuts any word that is wider than a line."""
    words: list[_Word] = []
    trailing_space = ""
    for timed in timed_words:
        text = re.sub(r"\s+", " ", trailing_space + timed.text)
        trailing_space = " " if text.endswith(" ") else ""
        text = text.rstrip()
        if text and words and _is_combining(text[0]):
            # In Thai and its neighbors, a token can begin with a mark on the last token's letter.
            words[-1].text += text
            words[-1].end_seconds = timed.end_seconds
        elif text:
            words.append(_Word(text, timed.start_seconds, timed.end_seconds))
    return [part for word in words for part in _cut_to_width(word, max_width)]


def _cut_to_width(word: _Word, max_width: int) -> Iterator[_Word]:
    """Yields a word in parts that fit a line, which share its time by their lengths."""
    seconds_per_char = (word.end_seconds - word.start_seconds) / len(word.text)
    text = word.text
    start = word.start_seconds
    while _width(text.lstrip()) > max_width:
        ends = [end for end in range(1, max_width + 2) if 0 < _width(text[:end].lstrip()) <= max_width]
        length = max(ends, key=lambda end: (not _is_combining(text[end]), text[end] == " ", end))
        yield _Word(text[:length], start, start + length * seconds_per_char)
        start += length * seconds_per_char
        text = text[length:]
    yield _Word(text, start, word.end_seconds)


def _is_combining(char: str) -> bool:
    return unicodedata.category(char).startswith("M")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in text)


def format_header(format: Format) -> str:
    """Returns the text that a subtitle file has before its first cue."""
    return "WEBVTT\n\n" if format == "vtt" else ""


def format_cue(format: Format, number: int, start: float, end: float, *lines: str) -> str:
    """Formats one cue. `number` counts from 1, and the times are in seconds."""
    text = "\n".join(" ".join(line.split()) for line in lines)
    times = f"{_timestamp(format, start)} --> {_timestamp(format, end)}"
    if format == "vtt":
        return f"{times}\n{html.escape(text, quote=False)}\n\n"
    # SubRip has no escapes, so an invisible character is inserted to break up any markup.
    text = _SRT_MARKUP.sub(rf"\g<0>{_WORD_JOINER}", text)
    return f"{number}\n{times}\n{text}\n\n"


def _timestamp(format: Format, time_seconds: float) -> str:
    """Formats a time as `HH:MM:SS.mmm`, with a comma for the point in SubRip."""
    seconds, milliseconds = divmod(round(time_seconds * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    separator = "." if format == "vtt" else ","
    return f"{hours:02}:{minutes:02}:{seconds:02}{separator}{milliseconds:03}"
