"""The client side of gRPC: channels to other services, and calls made on behalf of the current request."""

import time
from asyncio import InvalidStateError
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import grpc
from opentelemetry import propagate

from triptych.core.limits import MAX_INT32
from triptych.core.request_ids import REQUEST_ID_HEADER, request_id
from triptych.core.settings import Settings
from triptych.core.sizes import MIB
from triptych.rpc.status import from_rpc_error

Call = TypeVar("Call", bound=grpc.aio.Call)

PROBE_SECONDS = 1.0
"""The interval between the health probes of a replica, and between keepalive pings to it."""
_MAX_RECEIVED_MESSAGE_BYTES = 128 * MIB

current_deadline: ContextVar[float | None] = ContextVar("current_deadline", default=None)
"""The deadline of the call that is being served, in seconds on the monotonic clock, or None."""


class CallOptions(TypedDict):
    """The keyword arguments of a stub's method. `timeout` is in seconds."""

    timeout: float | None
    metadata: tuple[tuple[str, str], ...]


def open_channel(address: str, settings: Settings, tls_server_name: str = "") -> grpc.aio.Channel:
    """Opens a channel to another service, with TLS if `--tokenizer-ca-file` is set.

    `tls_server_name` is the name that the peer's certificate must have, if that is not the address's host.
    """
    options: list[tuple[str, int | str]] = [
        ("grpc.max_receive_message_length", _MAX_RECEIVED_MESSAGE_BYTES),
        # The services share a network, so no proxy is between them.
        ("grpc.enable_http_proxy", 0),
        # A service that restarts should be used again at once. Trying a Unix socket costs nothing.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100 if address.startswith("unix:") else 500),
        *keepalive_options(interval=PROBE_SECONDS, timeout=settings.peer_timeout),
    ]
    if not settings.tokenizer_ca_file:
        return grpc.aio.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(Path(settings.tokenizer_ca_file).read_bytes())
    if tls_server_name:
        options.append(("grpc.ssl_target_name_override", tls_server_name))
    return grpc.aio.secure_channel(address, credentials, options)


def keepalive_options(*, interval: float, timeout: float) -> list[tuple[str, int]]:
    """Returns the gRPC options that ping a peer every `interval` seconds and wait `timeout` for its reply.

    A peer that is frozen or cut off closes no connection, so only an unanswered ping ends its calls.
    """
    timeout_ms = min(round(1000 * timeout), MAX_INT32)
    return [
        ("grpc.keepalive_time_ms", round(1000 * interval)),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def call_options(api_key: str | None = None) -> CallOptions:
    """Returns the options that pass the current request's deadline, trace and id on to another service."""
    metadata = {}
    if api_key:
        metadata["authorization"] = f"Bearer {api_key}"
    if current_id := request_id.get():
        metadata[REQUEST_ID_HEADER] = current_id
    propagate.inject(metadata)
    deadline = current_deadline.get()
    timeout = None if deadline is None else deadline - time.monotonic()
    return CallOptions(timeout=timeout, metadata=tuple(metadata.items()))


@contextmanager
def cancel_on_exit(call: Call, peer: str) -> Iterator[Call]:
    """Cancels `call` when the block ends, which frees all that the call holds in other services.

    A gRPC error in the block is raised as a `RequestError`. `peer` names the service for its message.
    """
    try:
        yield call
    except grpc.aio.AioRpcError as error:
        raise from_rpc_error(error, peer) from None
    finally:
        call.cancel()


async def send(call: grpc.aio.StreamStreamCall[Any, Any], message: Any) -> None:
    """Writes a message to a call. If the peer has ended the call, the next read reports why, not this."""
    with suppress(InvalidStateError, grpc.aio.AioRpcError):
        await call.write(message)
