"""`triptych transcribe`."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from triptych.cli.connection import FILE, connect, connection_options
from triptych.core import subtitles

if TYPE_CHECKING:
    from triptych.v1.transcription_pb2 import TranscribeResponse

_SUBTITLES = ("srt", "vtt")


@click.command()
@click.argument("file", type=FILE)
@click.option("--language", help="The spoken language, such as en. By default it is detected.")
@click.option("--prompt", default="", help="Text that guides spelling and style.")
@click.option("--translate", is_flag=True, help="Write the text in English.")
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@click.option(
    "--format", type=click.Choice(["text", *_SUBTITLES]), help="By default, as the output's name says."
)
@connection_options
def transcribe(
    file: Path,
    language: str | None,
    prompt: str,
    translate: bool,
    output: Path | None,
    format: Any,
    **connection: Any,
) -> None:
    """Have a running server write down a recording."""
    if output and (not output.parent.is_dir() or (output.exists() and output.samefile(file))):
        raise click.BadParameter("it must be another file, in a folder that exists", param_hint="--output")
    format = format or (output.suffix[1:].lower() if output else "text")
    timed = format in _SUBTITLES
    with connect("MODALITY_AUDIO", **connection) as client:
        pieces = client.transcribe(
            file,
            language=language,
            prompt=prompt,
            translate=translate,
            timestamps="segments" if timed else None,
        )
        # A terminal shows whole lines above the bar.
        on_terminal = not output and sys.stdout.isatty()
        pieces_seen = _with_progress(pieces, file.name, on_terminal)
        texts = _cues(pieces_seen, format) if timed else _texts(pieces_seen, on_terminal)
        if not output:
            for text in texts:
                print(text, end="", flush=not on_terminal)
            return
        whole = "".join(texts)
    try:
        output.write_text(whole, "utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write {output}: {error.strerror}") from None


def _with_progress(
    pieces: Iterable["TranscribeResponse"], name: str, shares_screen: bool
) -> Iterator["TranscribeResponse"]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console,
        redirect_stdout=shares_screen,
        transient=shares_screen,
        disable=not console.is_terminal,
    ) as progress:
        bar = progress.add_task(escape(name), total=None)
        for piece in pieces:
            total = piece.expected_seconds or piece.summary.duration_seconds or None
            progress.update(bar, total=total, completed=piece.position_seconds)
            yield piece


def _texts(pieces: Iterable["TranscribeResponse"], as_lines: bool) -> Iterator[str]:
    yield from (re.sub(r"(?<=[.?!])( |$)", "\n", piece.text) if as_lines else piece.text for piece in pieces)
    yield "\n"


def _cues(pieces: Iterable["TranscribeResponse"], format: subtitles.Format) -> Iterator[str]:
    yield subtitles.heading(format)
    for number, each in enumerate((segment for piece in pieces for segment in piece.segments), 1):
        yield subtitles.cue(format, number, each.start_seconds, each.end_seconds, each.text)
