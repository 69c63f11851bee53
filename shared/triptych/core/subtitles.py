"""Formats subtitles as SubRip (srt) or WebVTT (vtt), one cue at a time."""

import html
import re
from typing import Literal

Format = Literal["srt", "vtt"]

_SRT_MARKUP = re.compile(r"<(?=[/a-zA-Z])|\{|--(?=>)")
"""Matches the start of text that a SubRip player would read as a tag or as a line of timestamps."""
_WORD_JOINER = "\u2060"


def format_header(format: Format) -> str:
    """Returns the text that a subtitle file has before its first cue."""
    return "WEBVTT\n\n" if format == "vtt" else ""


def format_cue(format: Format, number: int, start: float, end: float, text: str) -> str:
    """Formats one cue, with its text on one line. `number` counts from 1, and the times are in seconds."""
    text = " ".join(text.split())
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
