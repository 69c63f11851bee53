"""`triptych ask` and `triptych transcribe`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from triptych.cli.flags import DEFAULTS, VARIABLE_PREFIX

if TYPE_CHECKING:
    from triptych.client import Client

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MAX_MODELS = 16
_address = click.option(
    "--address",
    envvar=f"{VARIABLE_PREFIX}ADDRESS",
    metavar="HOST:PORT",
    help="A model's gRPC port. By default, the first suitable model of `triptych serve` on this machine.",
)


@click.command()
@click.argument("question")
@click.option("--image", "images", type=FILE, multiple=True, help="A picture to ask about. May be repeated.")
@click.option(
    "--detail", type=click.Choice(["auto", "low"]), default="auto", help="low is the smallest encoding."
)
@click.option("--system", help="An instruction that comes before the question.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), help="The most tokens in the answer.")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="Higher is more random.")
@_address
def ask(
    question: str,
    images: tuple[Path, ...],
    detail: Literal["auto", "low"],
    system: str | None,
    address: str | None,
    **sampling: Any,
) -> None:
    """Ask a running server a question, and print the answer as it comes."""
    from triptych.client import image, message

    turns = [message("system", system)] if system else []
    turns.append(message("user", *(image(path, detail=detail) for path in images), question))
    with _connect(address, "MODALITY_IMAGE" if images else "MODALITY_TEXT") as client:
        _print(piece.text for piece in client.generate(turns, **sampling))


@click.command()
@click.argument("file", type=FILE)
@click.option("--language", help="The spoken language, such as en. By default it is detected.")
@_address
def transcribe(file: Path, language: str | None, address: str | None) -> None:
    """Have a running server write down a recording."""
    from triptych.client import audio

    with _connect(address, "MODALITY_AUDIO") as client:
        _print(piece.text for piece in client.transcribe(audio(file), language=language))


def _print(pieces: Iterable[str]) -> None:
    begun = False
    for text in pieces:
        click.echo(text if begun else text.lstrip(), nl=False)
        begun = begun or bool(text.strip())
    click.echo()


@contextmanager
def _connect(address: str | None, modality: str) -> Iterator["Client"]:
    import grpc

    from triptych.client import Client

    address = address or _find_model(modality)
    try:
        with Client(address) as client:
            yield client
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata():
            raise click.ClickException(
                f"no server answers at {address}; is `triptych serve` running?"
            ) from None
        raise click.ClickException(error.details() or error.code().name) from None


def _find_model(modality: str) -> str:
    """`triptych serve` counts its ports up, so the search ends at the first that is not one of its own."""
    import grpc

    from triptych.client import Client
    from triptych.v1.inference_pb2 import Modality

    addresses = [f"{DEFAULTS.host}:{DEFAULTS.grpc_port + index}" for index in range(_MAX_MODELS)]
    with suppress(grpc.RpcError):
        for address in addresses:
            with Client(address) as client:
                if Modality.Value(modality) in client.get_model(timeout=5).modalities:
                    return address
    # Its refusal will say what is wrong.
    return addresses[0]
