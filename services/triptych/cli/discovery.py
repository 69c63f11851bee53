"""Finds the gRPC port of the model that a command needs, from an HTTP address, a gRPC one or none."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import click
import grpc

from triptych.cli.flags import DEFAULTS
from triptych.client import Client
from triptych.core.ports import join_address
from triptych.rpc.capabilities import input_names, task_names

_PROBE_SECONDS = 30
_MAX_LOCAL_MODELS = 16
"""Number of consecutive ports that are tried when no address is given."""


@dataclass(frozen=True)
class Target:
    """A served model, and how to reach it."""

    names: list[str]
    capabilities: set[str]
    """Its inputs and tasks, such as {"text", "image", "generate"}."""
    address: str
    client_kwargs: dict[str, Any]


def find_model(
    is_suitable: Callable[[set[str]], bool],
    address: str | None,
    name: str | None,
    client_kwargs: dict[str, Any],
) -> Target:
    """Returns the named model, or else the first that suits, or else the first, whose refusal says why."""
    is_http = (address or "").lower().startswith(("http://", "https://"))
    if is_http:
        targets = _listed_models(str(address), client_kwargs)
    else:
        targets = iter([_probe(address, client_kwargs)]) if address else _local_models(client_kwargs)
    passed_over = []
    for target in targets:
        if name in target.names if name else is_suitable(target.capabilities):
            break
        passed_over.append(target)
    else:
        if name:
            served = ", ".join(each.names[0] for each in passed_over)
            raise click.ClickException(f"the model {name!r} is not served there; choose from {served}")
        target = passed_over[0]
    if is_http:
        _check_grpc_port(target)
    return target


@contextmanager
def one_line_errors(address: str) -> Iterator[None]:
    """Turns a gRPC error in the block into a click error."""
    try:
        yield
    except grpc.RpcError as error:
        raise click.ClickException(_describe_error(error, address)) from None


def _describe_error(error: grpc.RpcError, address: str) -> str:
    # An error that came from a server has trailing metadata, and a failure to connect has none.
    if error.code() == grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata():
        return (
            f"no server answers at {address}; is `triptych serve` running, and does it use TLS? "
            "An HTTP address begins with http://"
        )
    return error.details() or error.code().name


def _probe(address: str, client_kwargs: dict[str, Any]) -> Target:
    with one_line_errors(address), Client(address, **client_kwargs) as client:
        model = client.get_model(timeout=_PROBE_SECONDS)
    capabilities = {*input_names(model), *task_names(model)}
    return Target([model.name, *model.aliases], capabilities, address, client_kwargs)


def _local_models(client_kwargs: dict[str, Any]) -> Iterator[Target]:
    """Yields the models of a local `triptych serve`, which have consecutive ports."""
    first, *others = (f"{DEFAULTS.host}:{DEFAULTS.grpc_port + index}" for index in range(_MAX_LOCAL_MODELS))
    yield _probe(first, client_kwargs)
    with suppress(click.ClickException):
        for address in others:
            yield _probe(address, client_kwargs)


def _listed_models(url: str, client_kwargs: dict[str, Any]) -> Iterator[Target]:
    """Yields the models of a gateway's `/v1/models`, each at its gRPC port on the gateway's host."""
    import httpx

    api_key = client_kwargs["api_key"]
    try:
        response = httpx.get(
            url.rstrip("/").removesuffix("/v1") + "/v1/models",
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            verify=ssl.create_default_context(cafile=client_kwargs["ca_file"]),
            timeout=_PROBE_SECONDS,
        )
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise click.ClickException(f"{url} needs its key; give it with --api-key")
        cards = response.raise_for_status().json()["data"]
        client_kwargs = client_kwargs | {"tls": client_kwargs["tls"] or response.url.scheme == "https"}
        targets = [
            Target(
                [card["root"], card["id"]] if card["root"] != card["id"] else [card["id"]],
                {*card["inputs"], *card["tasks"]},
                join_address(response.url.host, card["grpc_port"]),
                client_kwargs,
            )
            for card in cards
        ]
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise click.ClickException(f"no server answers at {url}: {error}") from None
    except (httpx.HTTPStatusError, ValueError, LookupError, TypeError):
        raise click.ClickException(f"{url} does not list models as Triptych does") from None
    if not targets:
        raise click.ClickException(f"{url} is still loading its models")
    return iter(targets)


def _check_grpc_port(target: Target) -> None:
    """Refuses a listed port that leads nowhere or to another model, as it may behind a proxy."""
    with suppress(click.ClickException):
        if _probe(target.address, target.client_kwargs).names[0] == target.names[0]:
            return
    raise click.ClickException(
        f"this command uses gRPC, and {target.names[0]} is not at {target.address}; "
        "behind a proxy, give the model's gRPC address as --address"
    )
