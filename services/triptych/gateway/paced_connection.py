"""Bounds the time for which one connection's HTTP or WebSocket parser holds the event loop.

Both parsers are written in Python, and one read can bring 40,000 chunks or frames of a byte each.
"""

import asyncio
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from triptych.core.sizes import KIB

_SLICE_BYTES = 16 * KIB
_TURN_SECONDS = 0.005
"""How long a connection may parse slices before the other connections have their turn."""
_HEARTBEAT_SECONDS = 0.5
_PONG_FRAME = b"\x8a\x00"
"""An empty WebSocket pong, which RFC 6455 allows as a heartbeat that needs no answer."""


class PacedConnection(asyncio.Protocol):
    """uvicorn's HTTP protocol, given the received bytes in slices, with a pause after each few milliseconds.

    It is also the transport of that protocol, and of the WebSocket protocol that may replace it. The app
    finds an event in `state.disconnected`, since ASGI reports a disconnect only after all queued messages.
    """

    def __init__(self, app_state: dict[str, Any], **uvicorn_arguments: Any) -> None:
        self._disconnected = asyncio.Event()
        app_state = app_state | {"disconnected": self._disconnected}
        # httptools drops the body of a request that offers an upgrade to HTTP/2, as Java's clients do.
        self._protocol: asyncio.Protocol = H11Protocol(app_state=app_state, **uvicorn_arguments)
        self._transport: Any = None
        self._unparsed = bytearray()
        self._next_turn: asyncio.Handle | None = None
        self._is_paused = False
        """Whether the protocol has asked for no more bytes."""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._protocol.connection_made(self)  # type: ignore[arg-type]

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        if not self._next_turn:
            self._parse()

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._unparsed.clear()
        self._disconnected.set()
        self._protocol.connection_lost(error)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def __getattr__(self, name: str) -> Any:
        """Passes on the methods of a transport that need no change, such as `write`."""
        return getattr(self._transport, name)

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        """Switches to the WebSocket protocol."""
        self._protocol = protocol
        asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._send_heartbeat)

    def pause_reading(self) -> None:
        self._is_paused = True
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        if not self._next_turn:
            self._next_turn = asyncio.get_running_loop().call_soon(self._parse)

    def _send_heartbeat(self) -> None:
        """Writes to a WebSocket that is not being read, where only a failed write can show a hang-up."""
        if self._disconnected.is_set() or self._transport.is_closing():
            return
        if self._is_paused:
            self._transport.write(_PONG_FRAME)
        asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._send_heartbeat)

    def _parse(self) -> None:
        """Takes one turn at parsing. The socket is read again only when all its bytes have been parsed."""
        self._next_turn = None
        deadline = time.monotonic() + _TURN_SECONDS
        while self._unparsed and not self._is_paused and not self._transport.is_closing():
            data = bytes(self._unparsed[:_SLICE_BYTES])
            del self._unparsed[:_SLICE_BYTES]
            self._protocol.data_received(data)
            if time.monotonic() > deadline and not self._transport.is_closing():
                self._transport.pause_reading()
                self._next_turn = self._next_turn or asyncio.get_running_loop().call_soon(self._parse)
                return
        if not self._is_paused and not self._transport.is_closing():
            self._transport.resume_reading()
