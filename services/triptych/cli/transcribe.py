"""`triptych transcribe`: sends recordings to a running server, and writes the text or subtitles."""

import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from triptych.cli import output_files, terminal
from triptych.cli.connection import CONCURRENCY, PATH_OR_STDIN, connect, connect_async, connection_options
from triptych.cli.transcript_formats import SUBTITLE_FORMATS, format_transcript
from triptych.core import subtitles
from triptych.core.errors import InvalidRequest

if TYPE_CHECKING:
    from triptych.client import AsyncClient, Transcription
    from triptych.v1.transcription_pb2 import TranscribeResponse

_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
_NEEDED = frozenset(["transcribe"])


@click.command()
@click.argument("file", type=PATH_OR_STDIN, nargs=-1, required=True)
@click.option("--language", help="The spoken language, such as en. By default it is detected.")
@click.option("--prompt", default="", help="Text that guides spelling and style.")
@click.option("--translate", is_flag=True, help="Write the text in English.")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="Write to this file or, for many recordings, into this folder.",
)
@click.option("--format", type=click.Choice(list(_SUFFIXES)), help="By default, as the output's name says.")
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
@click.option("--max-concurrency", type=CONCURRENCY, default=4, show_default=True, help="Recordings at once.")
@connection_options
def transcribe(
    file: tuple[Path, ...],
    language: str | None,
    prompt: str,
    translate: bool,
    output: Path | None,
    format: Any,
    max_line_width: int,
    max_line_count: int,
    max_cue_seconds: float,
    max_concurrency: int,
    **connection: Any,
) -> None:
    """Have a running server write down a recording.

    A - is one that is piped in. With several, or a folder, each gets a file of its own beside it.
    Files that exist already are kept.
    """
    try:
        cue_limits = subtitles.CueLimits(max_line_width, max_line_count, max_cue_seconds)
    except InvalidRequest as error:
        raise click.UsageError("--" + str(error).replace("_", "-")) from None
    is_many = len(file) > 1 or file[0].is_dir() or bool(output and output.is_dir())
    if is_many and terminal.STDIN in file:
        raise click.UsageError("a piped recording must be the only one, and its --output must be a file")
    if not format:
        format = output.suffix[1:].lower() if output and not is_many else "text"
    options: Transcription = {
        "language": language,
        "prompt": prompt,
        "translate": translate,
        "timestamps": "words" if format in (*SUBTITLE_FORMATS, "json") else None,
    }
    if is_many:
        _transcribe_each(file, output, format, cue_limits, options, max_concurrency, connection)
    else:
        _transcribe_one(file[0], output, format, cue_limits, options, connection)


def _transcribe_one(
    file: Path,
    output: Path | None,
    format: Any,
    cue_limits: subtitles.CueLimits,
    options: "Transcription",
    connection: dict[str, Any],
) -> None:
    """Writes one transcript to `output`, or prints it as it comes."""
    if output:
        output_files.check_output_path(output, [file])
    source = terminal.read_stdin() if file == terminal.STDIN else file
    to_terminal = not output and sys.stdout.isatty()
    with connect(_NEEDED.issubset, **connection) as client:
        chunks = _with_progress_bar(
            client.transcribe(source, **options), label=file.name, to_terminal=to_terminal
        )
        # A terminal shows only complete lines above the progress bar.
        deltas = format_transcript(chunks, format, cue_limits, one_sentence_per_line=to_terminal)
        if not output:
            for delta in deltas:
                print(delta, end="", flush=not to_terminal)
            return
        transcript = "".join(deltas)
    output_files.write_output(output, transcript)


def _transcribe_each(
    paths: Sequence[Path],
    folder: Path | None,
    format: Any,
    cue_limits: subtitles.CueLimits,
    options: "Transcription",
    max_concurrency: int,
    connection: dict[str, Any],
) -> None:
    """Writes the transcripts that do not exist yet. Each appears only once it is whole."""
    import uvloop

    from triptych.cli.bulk.grpc_jobs import grpc_job
    from triptych.cli.bulk.inputs import find_files, printable
    from triptych.cli.bulk.jobs import Job, JobRunner, Result

    if folder and not folder.is_dir() and (folder.exists() or folder.suffix.lower() in _SUFFIXES.values()):
        raise click.BadParameter(
            "for many recordings it must be a folder; see --format", param_hint="--output"
        )
    outputs = _output_paths(find_files(paths, ("audio", "video")), folder, _SUFFIXES[format])

    async def transcribe_file(client: "AsyncClient", file: Path) -> Result:
        chunks = [chunk async for chunk in client.transcribe(file, **options)]
        _write_whole(outputs[file], "".join(format_transcript(chunks, format, cue_limits)))
        return {}

    def print_failure(_: Job, result: Result) -> None:
        if result["error"]:
            print(printable(f"{result['file']}: error: {result['error']['message']}"), file=sys.stderr)

    async def run() -> int:
        async with connect_async(_NEEDED.issubset, **connection) as (client, capabilities, model_name):
            if "transcribe" not in capabilities:
                raise click.ClickException(f"{model_name} does not transcribe speech")
            jobs = [
                grpc_job(str(file), {"file": str(file)}, functools.partial(transcribe_file, client, file))
                for file, output in outputs.items()
                if not output.exists()
            ]
            return await JobRunner(
                len(outputs),
                len(outputs) - len(jobs),
                max_concurrency,
                "skipped, since a file of that name exists",
            ).run(jobs, print_failure)

    if uvloop.run(run()):
        raise SystemExit(1)


def _output_paths(files: Mapping[Path, Path], folder: Path | None, suffix: str) -> dict[Path, Path]:
    """Names each recording's transcript. Recordings that differ only in their suffixes keep those."""
    places = {file: folder / relative_path if folder else file for file, relative_path in files.items()}
    counts = Counter(place.with_suffix(suffix) for place in places.values())
    outputs = {
        file: place.with_suffix(suffix if counts[place.with_suffix(suffix)] == 1 else place.suffix + suffix)
        for file, place in places.items()
    }
    [(most_common, count)] = Counter(outputs.values()).most_common(1)
    if count > 1:
        raise click.UsageError(
            f"{count} recordings would be written to {most_common}; name their common folder"
        )
    return outputs


def _write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.partial")
    partial_path.write_text(text, encoding="utf-8")
    partial_path.replace(path)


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
