"""Calling another service, on behalf of the call being served."""

import time
from asyncio import InvalidStateError
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import grpc
from opentelemetry import propagate

from triptych.core.request_ids import HEADER, request_id
from triptych.core.settings import Settings
from triptych.core.sizes import MIB
from triptych.rpc.status import from_rpc_error

Call = TypeVar("Call", bound=grpc.aio.Call)

PROBE_SECONDS = 1.0
_MAX_RESPONSE_BYTES = 128 * MIB

deadline: ContextVar[float | None] = ContextVar("deadline", default=None)
"""That of the call being served, on the monotonic clock."""


class CallOptions(TypedDict):
    timeout: float | None
    metadata: tuple[tuple[str, str], ...]


def open_channel(address: str, settings: Settings, certified_name: str = "") -> grpc.aio.Channel:
    options: list[tuple[str, int | str]] = [
        ("grpc.max_receive_message_length", _MAX_RESPONSE_BYTES),
        # Stages are neighbours: no proxy lies between them, and one that comes back is wanted at once.
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        *ping_options(PROBE_SECONDS, settings.peer_timeout),
    ]
    if not settings.tokenizer_ca_file:
        return grpc.aio.insecure_channel(address, options)
    trust = grpc.ssl_channel_credentials(Path(settings.tokenizer_ca_file).read_bytes())
    options += [("grpc.ssl_target_name_override", certified_name)] if certified_name else []
    return grpc.aio.secure_channel(address, trust, options)


def ping_options(interval: float, timeout: float) -> list[tuple[str, int]]:
    """A peer that is frozen or cut off closes no connection. Unanswered pings end its calls."""
    milliseconds = min(round(1000 * timeout), 2**31 - 1)
    return [
        ("grpc.keepalive_time_ms", round(1000 * interval)),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def call_options(api_key: str | None = None) -> CallOptions:
    """Passes on the current deadline, trace and request id."""
    carrier = {"authorization": f"Bearer {api_key}"} if api_key else {}
    if current := request_id.get():
        carrier[HEADER] = current
    propagate.inject(carrier)
    ends = deadline.get()
    return CallOptions(
        timeout=None if ends is None else ends - time.monotonic(), metadata=tuple(carrier.items())
    )


@contextmanager
def owning(call: Call, peer: str) -> Iterator[Call]:
    """Ends the call with the block, which frees all that it holds downstream, and translates its errors."""
    try:
        yield call
    except grpc.aio.AioRpcError as error:
        raise from_rpc_error(error, peer) from None
    finally:
        call.cancel()


async def send(call: grpc.aio.StreamStreamCall[Any, Any], message: Any) -> None:
    """A write fails if the peer has ended the call, but only the next read can say why."""
    with suppress(InvalidStateError, grpc.aio.AioRpcError):
        await call.write(message)
