"""`triptych ask`: sends one chat request to a running server, and prints the streamed answer."""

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
    detail: Literal["auto", "low"],
    system: str | None,
    max_tokens: int | None,
    temperature: float,
    **connection: Any,
) -> None:
    """Ask a running server a question, and print the answer as it comes."""
    from triptych.client import audio, image, message

    messages = [message("system", system)] if system else []
    image_parts = [image(path, detail=detail) for path in images]
    messages.append(message("user", *image_parts, *map(audio, recordings), question))

    needed = {"text"}
    if images:
        needed.add("image")
    if recordings:
        needed.add("audio")
    with connect(needed.issubset, **connection) as client:
        chunks = client.generate(messages, max_tokens=max_tokens, temperature=temperature)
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
