"""`triptych ask`: sends one chat request to a running server, and prints the streamed answer."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import click

from triptych.cli.connection import EXISTING_FILE, connect, connection_options


@click.command()
@click.argument("question")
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
@connection_options
def ask(
    question: str,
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
    **connection: Any,
) -> None:
    """Ask a running server a question, and print the answer as it comes."""
    from triptych.client import audio, document, image, message, video
    from triptych.v1.content_pb2 import ChatOptions

    if not videos and (num_frames is not None or fps is not None):
        raise click.UsageError("--num-frames and --fps need --video")
    if not files and (pages or content != "auto"):
        raise click.UsageError("--pages and --content need --file")

    messages = [message("system", system)] if system else []
    image_parts = [image(path, detail=detail) for path in images]
    documents = [document(path, pages=pages, content=content, detail=detail) for path in files]
    parts = [*image_parts, *map(video, videos), *documents, *map(audio, recordings)]
    messages.append(message("user", *parts, question))  # type: ignore[arg-type]
    chat = None
    if videos:
        chat = ChatOptions(media_io_kwargs=json.dumps({"video": {"num_frames": num_frames, "fps": fps}}))

    needed = {"text"}
    if images or videos:
        needed.add("image")
    if recordings:
        needed.add("audio")
    with connect(needed.issubset, **connection) as client:
        chunks = client.generate(messages, chat=chat, max_tokens=max_tokens, temperature=temperature)
        _print_deltas(chunk.text for chunk in chunks)


def _print_deltas(deltas: Iterable[str]) -> None:
    """Prints streamed text as it arrives, without its leading whitespace and with a final line break."""
    has_printed = False
    for delta in deltas:
        if not has_printed:
            delta = delta.lstrip()
            has_printed = bool(delta)
        click.echo(delta, nl=False)
    click.echo()
