"""Calling another service, on behalf of the call being served."""

import time
from asyncio import InvalidStateError
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypedDict, TypeVar

import grpc
from opentelemetry import propagate

from triptych.core.limits import MAX_REQUEST_BYTES
from triptych.rpc.status import from_rpc_error

Call = TypeVar("Call", bound=grpc.aio.Call)

MESSAGE_LIMITS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", MAX_REQUEST_BYTES),
]

deadline: ContextVar[float | None] = ContextVar("deadline", default=None)
"""That of the call being served, on the monotonic clock."""


class CallOptions(TypedDict):
    timeout: float | None
    metadata: tuple[tuple[str, str], ...]


def open_channel(address: str) -> grpc.aio.Channel:
    options = [
        *MESSAGE_LIMITS,
        # Stages are neighbours: no proxy lies between them, and one that comes back is wanted at once.
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
    ]
    return grpc.aio.insecure_channel(address, options)


def call_options() -> CallOptions:
    """Passes on the current deadline and trace."""
    carrier: dict[str, str] = {}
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
