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

from triptych.cli.connection import (
    CONCURRENCY,
    EXISTING_FILE,
    EXISTING_PATH,
    connect,
    connect_async,
    connection_options,
)

_ABILITIES = {"image": "image", "video": "image", "audio": "audio", "file": "text"}
"""What a model must take for each kind of attachment."""


@click.command()
@click.argument("question")
@click.argument("paths", type=EXISTING_PATH, nargs=-1)
@click.option(
    "--image", "images", type=EXISTING_FILE, multiple=True, help="A picture to ask about. May be repeated."
)
@click.option(
    "--audio",
    "recordings",
    type=EXISTING_FILE,
    multiple=True,
    help="A recording to ask about. May be repeated.",
)
@click.option(
    "--video", "videos", type=EXISTING_FILE, multiple=True, help="A video to ask about. May be repeated."
)
@click.option("--num-frames", type=int, help="The frames to take from each video.  [default: by its length]")
@click.option("--fps", type=float, help="The frames to take from each second of a video.")
@click.option(
    "--file",
    "files",
    type=EXISTING_FILE,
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
@click.option(
    "--detail", type=click.Choice(["auto", "low"]), default="auto", help="low is the smallest encoding."
)
@click.option("--system", help="An instruction that comes before the question.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), help="The most tokens in the answer.")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="Higher is more random.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Write the answers about PATHS here as JSON Lines, and go on from what it holds.",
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
    """
    from triptych.client import audio, document, image, message, video
    from triptych.v1.content_pb2 import ChatOptions

    has_sampling = num_frames is not None or fps is not None
    if has_sampling and not (videos or paths):
        raise click.UsageError("--num-frames and --fps need --video")
    if (pages or content != "auto") and not (files or paths):
        raise click.UsageError("--pages and --content need --file")
    if output and not paths:
        raise click.UsageError("--output needs files or folders after the question")

    readers: dict[str, Callable[[Path], Any]] = {
        "image": functools.partial(image, detail=detail),
        "video": video,
        "file": functools.partial(document, pages=pages, content=content, detail=detail),
        "audio": audio,
    }
    attached = {"image": images, "video": videos, "file": files, "audio": recordings}
    parts = [readers[kind](path) for kind, group in attached.items() for path in group]
    chat = None
    if has_sampling:
        chat = ChatOptions(media_io_kwargs=json.dumps({"video": {"num_frames": num_frames, "fps": fps}}))

    def generate(client: Any, *own_parts: Any) -> Any:
        messages = [message("system", system)] if system else []
        messages.append(message("user", *parts, *own_parts, question))
        return client.generate(messages, chat=chat, max_tokens=max_tokens, temperature=temperature)

    needed = {"generate"} | {_ABILITIES[kind] for kind, group in attached.items() if group}
    if not paths:
        with connect(needed.issubset, **connection) as client:
            _print_deltas(chunk.text for chunk in generate(client))
        return

    async def answer(client: Any, kind: str, path: Path) -> dict[str, Any]:
        async with aclosing(generate(client, readers[kind](path))) as chunks:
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
    from triptych.cli.bulk.inputs import find_files, media_kind, printable
    from triptych.cli.bulk.jobs import Job, Result
    from triptych.cli.bulk.result_file import ResultFile

    # A file that was named, and whose name tells nothing, is most likely a picture.
    kinds = {
        path: media_kind(path) or "image" for path in find_files(paths, ("image", "video", "audio", "file"))
    }
    main_kind = statistics.mode(kinds.values())
    wanted = needed | {_ABILITIES[main_kind]}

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
            with ResultFile(output, (job.id for job in jobs)) as results:
                return await results.run(jobs, max_concurrency, None if output else print_result)

    if uvloop.run(run()):
        raise SystemExit(1)


def _print_deltas(deltas: Iterable[str]) -> None:
    """Prints streamed text as it arrives, without its leading whitespace and with a final line break."""
    has_printed = False
    for delta in deltas:
        if not has_printed:
            delta = delta.lstrip()
            has_printed = bool(delta)
        click.echo(delta, nl=False)
    click.echo()
