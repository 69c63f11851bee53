"""Formats a transcript as text, JSON or subtitles, for `triptych transcribe`."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from triptych.cli import output_files
from triptych.core import subtitles

if TYPE_CHECKING:
    from triptych.v1.transcription_pb2 import TranscribeResponse

SUBTITLE_FORMATS = ("srt", "vtt")
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])( |$)")


def format_transcript(
    chunks: Iterable["TranscribeResponse"],
    format: Any,
    limits: subtitles.CueLimits,
    *,
    one_sentence_per_line: bool = False,
) -> Iterator[str]:
    """Yields the pieces of a transcript in a format. An unknown one is text."""
    if format in SUBTITLE_FORMATS:
        return _format_subtitles(chunks, format, limits)
    if format == "json":
        return _format_json(chunks)
    return _format_text(chunks, one_sentence_per_line=one_sentence_per_line)


def _format_json(chunks: Iterable["TranscribeResponse"]) -> Iterator[str]:
    """Yields one object with the text, and its segments and words with their times in seconds."""

    def timed(span: Any) -> dict[str, Any]:
        return {"text": span.text.strip(), "start": span.start_seconds, "end": span.end_seconds}

    chunks = list(chunks)
    segments = [segment for chunk in chunks for segment in chunk.segments]
    transcript = {
        "text": "".join(chunk.text for chunk in chunks),
        "language": chunks[-1].summary.language_name,
        "duration": chunks[-1].summary.duration_seconds,
        "segments": [timed(segment) | {"words": list(map(timed, segment.words))} for segment in segments],
    }
    yield output_files.to_json_text(transcript)


def _format_text(chunks: Iterable["TranscribeResponse"], *, one_sentence_per_line: bool) -> Iterator[str]:
    """Yields the transcript as plain text, followed by a line break."""
    for chunk in chunks:
        yield _SENTENCE_BREAK.sub("\n", chunk.text) if one_sentence_per_line else chunk.text
    yield "\n"


def _format_subtitles(
    chunks: Iterable["TranscribeResponse"], format: subtitles.Format, limits: subtitles.CueLimits
) -> Iterator[str]:
    """Yields a subtitle file's heading, and then the cues of each segment."""
    yield subtitles.format_header(format)
    writer = subtitles.CueWriter(format, limits)
    for chunk in chunks:
        for segment in chunk.segments:
            yield writer.format_segment(segment.words)
