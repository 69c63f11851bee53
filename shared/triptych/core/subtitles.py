"""SubRip and WebVTT, a cue at a time."""

import html
import re
from typing import Literal

Format = Literal["srt", "vtt"]


def heading(format: Format) -> str:
    return "WEBVTT\n\n" if format == "vtt" else ""


def cue(format: Format, number: int, start: float, end: float, text: str) -> str:
    text = " ".join(text.split())
    if format == "vtt":
        return f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}\n\n"
    # SubRip has no escapes, but an invisible joiner keeps a player from seeing a tag or a line of times.
    text = re.sub(r"<(?=[/a-zA-Z])|\{|--(?=>)", "\\g<0>\u2060", text)
    return f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{text}\n\n"


def _clock(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
