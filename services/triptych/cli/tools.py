"""`triptych ask` and `triptych transcribe`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import click

from triptych.cli.flags import DEFAULTS, VARIABLE_PREFIX

if TYPE_CHECKING:
    from triptych.client import Client

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_MAX_MODELS = 16
Command = TypeVar("Command", bound=Callable[..., Any])
_CONNECTION_OPTIONS = (
    click.option("--ca-file", type=FILE, help="Use TLS, trusting the certificates in this file."),
    click.option("--tls", is_flag=True, help="Use TLS, trusting the usual authorities."),
    click.option("--api-key", envvar=f"{VARIABLE_PREFIX}API_KEY", metavar="KEY", help="The server's key."),
    click.option(
        "--address",
        envvar=f"{VARIABLE_PREFIX}ADDRESS",
        metavar="HOST:PORT",
        help="A model's gRPC port. By default, the first suitable model of `triptych serve` on this machine.",
    ),
)


def _connection_options(command: Command) -> Command:
    for option in _CONNECTION_OPTIONS:
        command = option(command)
    return command


@click.command()
@click.argument("question")
@click.option("--image", "images", type=FILE, multiple=True, help="A picture to ask about. May be repeated.")
@click.option(
    "--detail", type=click.Choice(["auto", "low"]), default="auto", help="low is the smallest encoding."
)
@click.option("--system", help="An instruction that comes before the question.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31 - 1), help="The most tokens in the answer.")
@click.option("--temperature", type=float, default=0.0, show_default=True, help="Higher is more random.")
@_connection_options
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
    with _connect("MODALITY_IMAGE" if images else "MODALITY_TEXT", **connection) as client:
        _print(piece.text for piece in client.generate(turns, max_tokens=max_tokens, temperature=temperature))


@click.command()
@click.argument("file", type=FILE)
@click.option("--language", help="The spoken language, such as en. By default it is detected.")
@_connection_options
def transcribe(file: Path, language: str | None, **connection: Any) -> None:
    """Have a running server write down a recording."""
    from triptych.client import audio

    with _connect("MODALITY_AUDIO", **connection) as client:
        _print(piece.text for piece in client.transcribe(audio(file), language=language))


def _print(pieces: Iterable[str]) -> None:
    begun = False
    for text in pieces:
        click.echo(text if begun else text.lstrip(), nl=False)
        begun = begun or bool(text.strip())
    click.echo()


@contextmanager
def _connect(modality: str, address: str | None, **access: Any) -> Iterator["Client"]:
    import grpc

    from triptych.client import Client

    address = address or _find_model(modality, access)
    try:
        with Client(address, **access) as client:
            yield client
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata():
            raise click.ClickException(
                f"no server answers at {address}; is `triptych serve` running, and does it use TLS?"
            ) from None
        raise click.ClickException(error.details() or error.code().name) from None


def _find_model(modality: str, access: dict[str, Any]) -> str:
    """`triptych serve` counts its ports up, so the search ends at the first that is not one of its own."""
    import grpc

    from triptych.client import Client
    from triptych.v1.inference_pb2 import Modality

    addresses = [f"{DEFAULTS.host}:{DEFAULTS.grpc_port + index}" for index in range(_MAX_MODELS)]
    with suppress(grpc.RpcError):
        for address in addresses:
            with Client(address, **access) as client:
                if Modality.Value(modality) in client.get_model(timeout=5).modalities:
                    return address
    # Its refusal will say what is wrong.
    return addresses[0]
