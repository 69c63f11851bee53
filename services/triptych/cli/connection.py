"""How `triptych ask` and `triptych transcribe` reach a server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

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


def connection_options(command: Command) -> Command:
    for option in _CONNECTION_OPTIONS:
        command = option(command)
    return command


@contextmanager
def connect(modality: str, address: str | None, **access: Any) -> Iterator["Client"]:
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
