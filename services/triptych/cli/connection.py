"""The connection flags and the gRPC client that `triptych ask`, `chat`, `embed` and `transcribe` share."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from triptych.cli.flags import ENV_PREFIX

if TYPE_CHECKING:
    from triptych.client import AsyncClient, Client

Command = TypeVar("Command", bound=Callable[..., Any])

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
FILE_OR_STDIN = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
PATH_OR_STDIN = click.Path(exists=True, allow_dash=True, path_type=Path)
CONCURRENCY = click.IntRange(1, 4096)


def _parse_client_key(text: str) -> str:
    """Parses the key that a client sends. Of several, as in a server's variable, it takes the first."""
    key = next(iter(text.split()), "")
    # HTTP and gRPC libraries would refuse such a key with a message that quotes it.
    if not (key.isascii() and key.isprintable()):
        raise ValueError("a key must be printable ASCII")
    return key


api_key_option = click.option(
    "--api-key",
    type=_parse_client_key,
    envvar=f"{ENV_PREFIX}API_KEY",
    metavar="KEY",
    help="The server's key.",
)
_CONNECTION_OPTIONS = (
    click.option("--ca-file", type=EXISTING_FILE, help="Use TLS, trusting the certificates in this file."),
    click.option("--tls", is_flag=True, help="Use TLS, trusting the usual authorities."),
    api_key_option,
    click.option(
        "--address",
        envvar=f"{ENV_PREFIX}ADDRESS",
        metavar="ADDRESS",
        help="The server's http:// address, or a model's gRPC HOST:PORT. By default, `triptych serve` here.",
    ),
    click.option("--model", "-m", metavar="NAME", help="By default, the first model that suits."),
)


def connection_options(command: Command) -> Command:
    """Adds the options whose values `connect` takes as keyword arguments to a click command."""
    for option in _CONNECTION_OPTIONS:
        command = option(command)
    return command


@contextmanager
def connect(
    is_suitable: Callable[[set[str]], bool], address: str | None, model: str | None, **client_kwargs: Any
) -> Iterator["Client"]:
    """Opens a client of the named or else the first suitable model, and shortens gRPC errors to a line."""
    from triptych.cli.discovery import find_model, one_line_errors
    from triptych.client import Client

    target = find_model(is_suitable, address, model, client_kwargs)
    with one_line_errors(target.address), Client(target.address, **target.client_kwargs) as client:
        yield client


@asynccontextmanager
async def connect_async(
    is_suitable: Callable[[set[str]], bool], address: str | None, model: str | None, **client_kwargs: Any
) -> AsyncIterator[tuple["AsyncClient", set[str], str]]:
    """Like `connect`, for many calls at once. It also gives the model's capabilities and its name."""
    from triptych.cli.discovery import find_model
    from triptych.client import AsyncClient

    target = find_model(is_suitable, address, model, client_kwargs)
    async with AsyncClient(target.address, **target.client_kwargs) as client:
        yield client, target.capabilities, target.names[0]
