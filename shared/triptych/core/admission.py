"""Admission control: limits on the number of requests that a service holds, and on their bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from triptych.core.errors import Overloaded, Unavailable
from triptych.core.sizes import MIB, format_size

_ORDINARY_CHUNK_BYTES = 4 * MIB
"""A stream's message of up to this size is never refused, so that a full server ends no ordinary stream."""


class Admission:
    """Counts a service's requests in flight and their bytes, and rejects new ones beyond its limits."""

    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._max_requests = max_requests
        self.num_requests = 0
        """Number of requests in flight."""
        self.num_bytes = 0
        """Bytes charged to all the requests in flight."""
        self.is_closed = False
        """Whether the server is shutting down, and so rejects every new request."""

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Holds one request for the length of the block, in which `charge_bytes` counts against it.

        Raises `Overloaded` if there are too many requests, and `Unavailable` during shutdown.
        """
        if self.is_closed:
            raise Unavailable("this server is shutting down")
        if self.num_requests >= self._max_requests:
            raise Overloaded(
                f"{self.num_requests} requests are here already (--max-concurrent-requests); try later"
            )
        self.num_requests += 1
        request = _AdmittedRequest(self)
        _current_request.set(request)
        try:
            yield
        finally:
            self.num_requests -= 1
            self.num_bytes -= request.num_bytes
            request.has_ended = True


@dataclass
class _AdmittedRequest:
    """A request in flight, with the bytes that have been charged to it."""

    admission: Admission
    num_bytes: int = 0
    has_ended: bool = False


_current_request: ContextVar[_AdmittedRequest | None] = ContextVar("admitted_request", default=None)


def check_queued_bytes(num_bytes: int) -> None:
    """Raises `Overloaded` if `num_bytes` more would exceed the service's byte limit.

    The current request is never rejected while it is the only one that holds any bytes.
    """
    request = _current_request.get()
    if request is None:
        return
    total_bytes = request.admission.num_bytes
    others_hold_bytes = total_bytes > request.num_bytes
    if others_hold_bytes and total_bytes + num_bytes > request.admission.max_bytes:
        raise Overloaded(
            f"requests of {format_size(total_bytes)} are here already (--max-queued-bytes); try later"
        )


def charge_bytes(num_bytes: int) -> None:
    """Counts `num_bytes` against the byte limit until the current request ends, or raises `Overloaded`."""
    check_queued_bytes(num_bytes)
    record_bytes(num_bytes)


def record_bytes(num_bytes: int) -> None:
    """Like `charge_bytes`, but never refuses. It is for an answer, whose work has been done already."""
    _add_bytes(_current_request.get(), num_bytes)


@contextmanager
def holding_chunk(num_bytes: int) -> Iterator[None]:
    """Charges one message of a stream for the length of the block. Only a large one may be refused."""
    request = _current_request.get()
    if num_bytes > _ORDINARY_CHUNK_BYTES:
        check_queued_bytes(num_bytes)
    record_bytes(num_bytes)
    try:
        yield
    finally:
        _add_bytes(request, -num_bytes)


def _add_bytes(request: _AdmittedRequest | None, num_bytes: int) -> None:
    # A request's tasks may outlive it by a moment, and its bytes have been released by then.
    if request is not None and not request.has_ended:
        request.num_bytes += num_bytes
        request.admission.num_bytes += num_bytes


def charged_bytes() -> int:
    """Returns the bytes that have been charged to the current request, or 0 outside a request."""
    request = _current_request.get()
    return request.num_bytes if request else 0
