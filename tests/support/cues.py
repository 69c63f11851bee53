"""Reads subtitle files, and checks that they are fit to watch."""

import html
import itertools
import re
from typing import NamedTuple


class Cue(NamedTuple):
    start: float
    end: float
    lines: list

    @property
    def text(self):
        return " ".join(self.lines)


def _seconds(timestamp):
    hours, minutes, seconds = timestamp.replace(",", ".").split(":")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds)


def parse_cues(subtitles, max_line_width=42, max_line_count=2, max_cue_seconds=7):
    """Returns the cues of an SRT or VTT file, after checking their form and their limits."""
    is_vtt = subtitles.startswith("WEBVTT\n\n")
    *blocks, rest = subtitles.removeprefix("WEBVTT\n\n").split("\n\n")
    assert rest == ""
    cues = []
    for number, block in enumerate(blocks, start=1):
        lines = block.splitlines()
        if not is_vtt:
            assert lines.pop(0) == str(number)
        start, end = map(_seconds, lines.pop(0).split(" --> "))
        assert not any(re.search(r"-->|<[/a-z]", line) for line in lines)
        lines = [html.unescape(line) if is_vtt else line.replace("\u2060", "") for line in lines]
        assert 0 < end - start <= max_cue_seconds + 1e-3
        assert 1 <= len(lines) <= max_line_count
        assert all(0 < len(line) <= max_line_width for line in lines)
        cues.append(Cue(start, end, lines))
    assert all(cue.end <= following.start for cue, following in itertools.pairwise(cues))
    return cues
