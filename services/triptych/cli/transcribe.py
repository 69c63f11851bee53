"""`triptych transcribe`: sends an audio file to a running server, and writes the text or subtitles."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from triptych.cli.connection import EXISTING_FILE, connect, connection_options
from triptych.core import subtitles
from triptych.core.errors import InvalidRequest

if TYPE_CHECKING:
    from triptych.v1.transcription_pb2 import TranscribeResponse

_SUBTITLE_FORMATS = ("srt", "vtt")
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])( |$)")


@click.command()
@click.argument("file", type=EXISTING_FILE)
@click.option("--language", help="The spoken language, such as en. By default it is detected.")
@click.option("--prompt", default="", help="Text that guides spelling and style.")
@click.option("--translate", is_flag=True, help="Write the text in English.")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@click.option(
    "--format", type=click.Choice(["text", *_SUBTITLE_FORMATS]), help="By default, as the output's name says."
)
@click.option(
    "--max-line-width",
    default=subtitles.CueLimits.max_line_width,
    show_default=True,
    help="The most characters in a line of subtitles.",
)
@click.option(
    "--max-line-count",
    default=subtitles.CueLimits.max_line_count,
    show_default=True,
    help="The most lines in a cue.",
)
@click.option(
    "--max-cue-seconds",
    default=subtitles.CueLimits.max_cue_seconds,
    show_default=True,
    help="The longest that a cue is shown.",
)
@connection_options
def transcribe(
    file: Path,
    language: str | None,
    prompt: str,
    translate: bool,
    output: Path | None,
    format: Any,
    max_line_width: int,
    max_line_count: int,
    max_cue_seconds: float,
    **connection: Any,
) -> None:
    """Have a running server write down a recording."""
    try:
        cue_limits = subtitles.CueLimits(max_line_width, max_line_count, max_cue_seconds)
    except InvalidRequest as error:
        raise click.UsageError("--" + str(error).replace("_", "-")) from None
    if output:
        _check_output_path(output, input_path=file)
    if not format:
        format = output.suffix[1:].lower() if output else "text"
    is_subtitles = format in _SUBTITLE_FORMATS
    to_terminal = not output and sys.stdout.isatty()

    # A model that also reads text takes audio only in a conversation.
    with connect(lambda modalities: modalities == {"audio"}, **connection) as client:
        responses = client.transcribe(
            file,
            language=language,
            prompt=prompt,
            translate=translate,
            timestamps="words" if is_subtitles else None,
        )
        chunks = _with_progress_bar(responses, label=file.name, to_terminal=to_terminal)
        if is_subtitles:
            deltas = _format_subtitles(chunks, format, cue_limits)
        else:
            # A terminal shows only complete lines above the progress bar.
            deltas = _format_text(chunks, one_sentence_per_line=to_terminal)
        if not output:
            for delta in deltas:
                print(delta, end="", flush=not to_terminal)
            return
        transcript = "".join(deltas)
    try:
        output.write_text(transcript, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write {output}: {error.strerror}") from None


def _check_output_path(output: Path, input_path: Path) -> None:
    """Rejects an output path that lies in a missing folder or would overwrite the audio."""
    if not output.parent.is_dir() or (output.exists() and output.samefile(input_path)):
        raise click.BadParameter("it must be another file, in a folder that exists", param_hint="--output")


def _with_progress_bar(
    chunks: Iterable["TranscribeResponse"], *, label: str, to_terminal: bool
) -> Iterator["TranscribeResponse"]:
    """Yields `chunks` unchanged while a bar on stderr shows the position in the audio.

    With `to_terminal`, what is printed meanwhile appears above the bar, and the bar is erased at the end.
    """
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console,
        redirect_stdout=to_terminal,
        transient=to_terminal,
        disable=not console.is_terminal,
    ) as progress:
        task_id = progress.add_task(escape(label), total=None)
        for chunk in chunks:
            total_seconds = chunk.expected_seconds or chunk.summary.duration_seconds or None
            progress.update(task_id, total=total_seconds, completed=chunk.position_seconds)
            yield chunk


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
