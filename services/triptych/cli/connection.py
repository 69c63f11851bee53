"""The connection flags and the gRPC client that `triptych ask`, `embed` and `transcribe` share."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from triptych.cli.flags import DEFAULTS, ENV_PREFIX

if TYPE_CHECKING:
    from triptych.client import AsyncClient, Client
    from triptych.v1.inference_pb2 import GetModelResponse

Command = TypeVar("Command", bound=Callable[..., Any])

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
CONCURRENCY = click.IntRange(1, 4096)
_PROBE_SECONDS = 5
_MAX_LOCAL_MODELS = 16
"""Number of consecutive ports that are tried when no address is given."""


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
        metavar="HOST:PORT",
        help="A model's gRPC port. By default, the first suitable model of `triptych serve` on this machine.",
    ),
)


def connection_options(command: Command) -> Command:
    """Adds the options whose values `connect` takes as keyword arguments to a click command."""
    for option in _CONNECTION_OPTIONS:
        command = option(command)
    return command


@contextmanager
def connect(
    is_suitable: Callable[[set[str]], bool], address: str | None, **client_kwargs: Any
) -> Iterator["Client"]:
    """Opens a client, and turns gRPC errors in the block into one-line click errors.

    Without an address, it uses the first local model whose `abilities` suit.
    """
    import grpc

    from triptych.client import Client

    address = address or _find_local_model(is_suitable, client_kwargs)
    try:
        with Client(address, **client_kwargs) as client:
            yield client
    except grpc.RpcError as error:
        # An error that came from a server has trailing metadata, and a failure to connect has none.
        if error.code() == grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata():
            raise click.ClickException(
                f"no server answers at {address}; is `triptych serve` running, and does it use TLS?"
            ) from None
        raise click.ClickException(error.details() or error.code().name) from None


@asynccontextmanager
async def connect_async(
    is_suitable: Callable[[set[str]], bool], address: str | None, **client_kwargs: Any
) -> AsyncIterator[tuple["AsyncClient", set[str], str]]:
    """Like `connect`, for many calls at once. It also gives the model's `abilities` and its name."""
    from triptych.client import AsyncClient

    address = address or _find_local_model(is_suitable, client_kwargs)
    with connect(is_suitable, address, **client_kwargs) as probe:
        model = probe.get_model(timeout=_PROBE_SECONDS)
    async with AsyncClient(address, **client_kwargs) as client:
        yield client, abilities(model), model.name


def abilities(model: "GetModelResponse") -> set[str]:
    """Returns the names of a model's modalities and tasks, such as {"text", "image", "generate"}."""
    from triptych.v1.inference_pb2 import Modality, Task

    names = [*map(Modality.Name, model.modalities), *map(Task.Name, model.tasks)]
    found = {name.partition("_")[2].lower() for name in names}
    if not model.tasks:
        # An older server names no task.
        found.add("generate" if "text" in found else "transcribe")
    return found


def _find_local_model(is_suitable: Callable[[set[str]], bool], client_kwargs: dict[str, Any]) -> str:
    """Returns the address of the first suitable model of a local `triptych serve`.

    The models have consecutive ports, so the search stops at the first port whose call fails.
    """
    import grpc

    from triptych.client import Client

    addresses = [f"{DEFAULTS.host}:{DEFAULTS.grpc_port + index}" for index in range(_MAX_LOCAL_MODELS)]
    with suppress(grpc.RpcError):
        for address in addresses:
            with Client(address, **client_kwargs) as client:
                if is_suitable(abilities(client.get_model(timeout=_PROBE_SECONDS))):
                    return address
    # No model is suitable. The request goes to the first port, whose error will tell the user why.
    return addresses[0]
