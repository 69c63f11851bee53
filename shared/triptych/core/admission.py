"""Bounds the requests that a service holds, by number and by bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from triptych.core.errors import Overloaded, Unavailable
from triptych.core.sizes import format_size


class Admission:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.requests = self.bytes = 0
        self.is_closed = False
        self._max_requests = max_requests

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Within the block, `charge` counts for this request."""
        if self.is_closed:
            raise Unavailable("this server is shutting down")
        if self.requests >= self._max_requests:
            raise Overloaded(
                f"{self.requests} requests are here already (--max-concurrent-requests); try later"
            )
        self.requests += 1
        _ticket.set(ticket := _Ticket(self))
        try:
            yield
        finally:
            self.requests -= 1
            self.bytes -= ticket.bytes


@dataclass
class _Ticket:
    admission: Admission
    bytes: int = 0


_ticket: ContextVar[_Ticket | None] = ContextVar("ticket", default=None)


def check_queued_bytes(size: int) -> None:
    """Refuses the current request if `size` more bytes would not fit. One alone always fits."""
    if ticket := _ticket.get():
        held = ticket.admission.bytes
        if held > ticket.bytes and held + size > ticket.admission.max_bytes:
            raise Overloaded(
                f"requests of {format_size(held)} are here already (--max-queued-bytes); try later"
            )


def charge_bytes(size: int) -> None:
    """Counts `size` bytes as held until the current request ends."""
    check_queued_bytes(size)
    if ticket := _ticket.get():
        ticket.bytes += size
        ticket.admission.bytes += size
