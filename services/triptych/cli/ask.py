"""`triptych ask`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import click

from triptych.cli.connection import FILE, connect, connection_options


@click.command()
@click.argument("question")
@click.option("--image", "images", type=FILE, multiple=True, help="A picture to ask about. May be repeated.")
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
    detail: Literal["auto", "low"],
    system: str | None,
    max_tokens: int | None,
    temperature: float,
    **connection: Any,
) -> None:
    """Ask a running server a question, and print the answer as it comes."""
    from triptych.client import image, message

    turns = [message("system", system)] if system else []
    turns.append(message("user", *(image(path, detail=detail) for path in images), question))
    with connect("MODALITY_IMAGE" if images else "MODALITY_TEXT", **connection) as client:
        _print(piece.text for piece in client.generate(turns, max_tokens=max_tokens, temperature=temperature))


def _print(pieces: Iterable[str]) -> None:
    begun = False
    for text in pieces:
        click.echo(text if begun else text.lstrip(), nl=False)
        begun = begun or bool(text.strip())
    click.echo()
