"""`triptych ask`: asks a running server one question, or the same question about each of many files."""

import functools
import json
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Literal

import click

from triptych.cli import output_files, terminal
from triptych.cli.attachments import attachment_kind, detail_option, read_attachment
from triptych.cli.connection import (
    CONCURRENCY,
    FILE_OR_STDIN,
    PATH_OR_STDIN,
    connect,
    connect_async,
    connection_options,
)
from triptych.core.limits import MAX_INT32

_NEEDED_INPUTS = {"image": "image", "video": "image", "audio": "audio", "file": "text"}
"""What a model must take for each kind of attachment."""


@click.command()
@click.argument("question", required=True, default=lambda: "-")
@click.argument("paths", type=PATH_OR_STDIN, nargs=-1)
@click.option(
    "--image", "images", type=FILE_OR_STDIN, multiple=True, help="A picture to ask about. May be repeated."
)
@click.option(
    "--audio",
    "recordings",
    type=FILE_OR_STDIN,
    multiple=True,
    help="A recording to ask about. May be repeated.",
)
@click.option(
    "--video", "videos", type=FILE_OR_STDIN, multiple=True, help="A video to ask about. May be repeated."
)
@click.option("--num-frames", type=int, help="The frames to take from each video.  [default: by its length]")
@click.option("--fps", type=float, help="The frames to take from each second of a video.")
@click.option(
    "--file",
    "files",
    type=FILE_OR_STDIN,
    multiple=True,
    help="A PDF or a TIFF to ask about. May be repeated.",
)
@click.option("--pages", default="", help="The pages of each file, such as 1-3,7.  [default: all]")
@click.option(
    "--content",
    type=click.Choice(["auto", "text", "images"]),
    default="auto",
    help="What the model is given of each page. auto is both, if it takes pictures.",
)
@detail_option
@click.option("--system", help="An instruction that comes before the question.")
@click.option("--max-tokens", type=click.IntRange(1, MAX_INT32), help="The most tokens in the answer.")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="Higher is more random.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Write to this file, as JSON if it is a .json. Answers about PATHS are otherwise JSON Lines.",
)
@click.option("--max-concurrency", type=CONCURRENCY, default=16, show_default=True, help="PATHS at once.")
@connection_options
def ask(
    question: str,
    paths: tuple[Path, ...],
    images: tuple[Path, ...],
    recordings: tuple[Path, ...],
    videos: tuple[Path, ...],
    num_frames: int | None,
    fps: float | None,
    files: tuple[Path, ...],
    pages: str,
    content: Literal["auto", "text", "images"],
    detail: Literal["auto", "low"],
    system: str | None,
    max_tokens: int | None,
    temperature: float,
    output: Path | None,
    max_concurrency: int,
    **connection: Any,
) -> None:
    """Ask a running server a question, and print the answer as it comes.

    With PATHS, which are files or folders, the question is asked about each file by itself.
    A - stands for piped input: as the question, as a text after it, or as an attachment's file.
    """
    from triptych.client import message
    from triptych.v1.content_pb2 import ChatOptions

    has_sampling = num_frames is not None or fps is not None
    if has_sampling and not (videos or paths):
        raise click.UsageError("--num-frames and --fps need --video")
    if (pages or content != "auto") and not (files or paths):
        raise click.UsageError("--pages and --content need --file")
    attached = {"image": images, "video": videos, "file": files, "audio": recordings}
    attached_paths = [path for group in attached.values() for path in group]
    question = _with_piped_text(question, paths, attached_paths)
    paths = tuple(path for path in paths if path != terminal.STDIN)

    read = functools.partial(read_attachment, detail=detail, pages=pages, content=content)
    parts = [
        read(kind, terminal.read_stdin() if path == terminal.STDIN else path)
        for kind, group in attached.items()
        for path in group
    ]
    chat = None
    if has_sampling:
        chat = ChatOptions(media_io_kwargs=json.dumps({"video": {"num_frames": num_frames, "fps": fps}}))

    def generate(client: Any, *own_parts: Any) -> Any:
        messages = [message("system", system)] if system else []
        messages.append(message("user", *parts, *own_parts, question))
        return client.generate(messages, chat=chat, max_tokens=max_tokens, temperature=temperature)

    needed = {"generate"} | {_NEEDED_INPUTS[kind] for kind, group in attached.items() if group}
    if not paths:
        output = None if output == terminal.STDIN else output
        if output:
            output_files.check_output_path(output, attached_paths)
        with connect(needed.issubset, **connection) as client:
            deltas = terminal.with_spinner(generate(client), has_media=bool(parts))
            answer_fields = _join_answer(deltas if output else terminal.print_answer(deltas))
        if output:
            is_json = output_files.is_json_path(output)
            text = output_files.to_json_text(answer_fields) if is_json else answer_fields["text"] + "\n"
            output_files.write_output(output, text)
        return

    async def answer(client: Any, kind: str, path: Path) -> dict[str, Any]:
        async with aclosing(generate(client, read(kind, path))) as chunks:
            texts = [chunk.text async for chunk in chunks]
        return {"text": "".join(texts).strip()}

    options = [
        question,
        system,
        max_tokens,
        temperature,
        detail,
        pages,
        content,
        num_frames,
        fps,
        str(attached),
    ]
    _ask_about_each(paths, answer, needed, options, output, max_concurrency, connection)


def _ask_about_each(
    paths: Sequence[Path],
    answer: Callable[..., Any],
    needed: set[str],
    options: list[Any],
    output: Path | None,
    max_concurrency: int,
    connection: dict[str, Any],
) -> None:
    """Awaits `answer(client, kind, path)` for each file. `options` has all else that decides an answer."""
    import uvloop

    from triptych.cli.bulk.grpc_jobs import file_job
    from triptych.cli.bulk.inputs import find_files, printable
    from triptych.cli.bulk.jobs import Job, Result
    from triptych.cli.bulk.json_array import json_lines_of
    from triptych.cli.bulk.result_file import ResultFile

    kinds = {path: attachment_kind(path) for path in find_files(paths, ("image", "video", "audio", "file"))}
    main_kind = statistics.mode(kinds.values())
    wanted = needed | {_NEEDED_INPUTS[main_kind]}

    def print_result(_: Job, result: Result) -> None:
        text = f"error: {result['error']['message']}" if result["error"] else result["text"]
        print(
            f"{printable(result['file'])}: {printable(text)}",
            file=sys.stderr if result["error"] else sys.stdout,
            flush=True,
        )

    async def run() -> int:
        async with connect_async(wanted.issubset, **connection) as (client, _, model_name):
            jobs = [
                file_job(path, [model_name, *options], functools.partial(answer, client, kind, path))
                for path, kind in kinds.items()
            ]
            with (
                json_lines_of(output) as lines_path,
                ResultFile(lines_path, (job.id for job in jobs)) as results,
            ):
                return await results.run(jobs, max_concurrency, None if output else print_result)

    if uvloop.run(run()):
        raise SystemExit(1)


def _with_piped_text(question: str, paths: Sequence[Path], attached_paths: Sequence[Path]) -> str:
    """Returns the question, which the piped text is or follows if a - says so."""
    num_readers = (question == "-") + [*paths, *attached_paths].count(terminal.STDIN)
    if num_readers > 1:
        raise click.UsageError("piped input can stand for only one thing; give the question and one -")
    if question == "-":
        if sys.stdin.isatty():
            raise click.UsageError("give a question, or pipe one in")
        return terminal.read_stdin_text()
    if terminal.STDIN in paths:
        return f"{question}\n\n{terminal.read_stdin_text()}"
    if not num_readers:
        terminal.note_unread_pipe()
    return question


def _join_answer(deltas: Iterable[Any]) -> dict[str, Any]:
    """Returns a whole answer as the JSON that `--output` writes."""
    from triptych.v1.inference_pb2 import FinishReason

    deltas = list(deltas)
    last = deltas[-1]
    timings = {name: getattr(last.timings, name) for name in last.timings.DESCRIPTOR.fields_by_name}
    seconds = {name: value for name, value in timings.items() if isinstance(value, float)}
    counts = {name: value for name, value in timings.items() if name not in seconds}
    return {
        "text": "".join(delta.text for delta in deltas).strip(),
        "reasoning": "".join(delta.reasoning for delta in deltas).strip(),
        "finish_reason": FinishReason.Name(last.finish_reason).removeprefix("FINISH_REASON_").lower(),
        "usage": {name: getattr(last.usage, name) for name in last.usage.DESCRIPTOR.fields_by_name},
        "timings": {f"{name}_ms": round(1000 * value, 2) for name, value in seconds.items()} | counts,
    }
