"""What the gateway tracks of one HTTP request: who logs it, its timings, and whether it is a stream."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from opentelemetry import context, propagate, trace
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.errors import unexpected
from triptych.core.settings import Settings
from triptych.telemetry.request_log import (
    ABANDONED_STATUS,
    LOGGED_BY_GATEWAY,
    RequestRecord,
    log_request,
    start_record,
)
from triptych.telemetry.timeline import Phase
from triptych.v1.timings_pb2 import Timings

SERVER_TIMING_HEADER = "server-timing"
_PHASE_NAMES = [field.name for field in Timings.DESCRIPTOR.fields if field.name.upper() in Phase.__members__]
_POLLED_PATHS = ("/health", "/ping", "/metrics")


@dataclass
class Exchange:
    """One HTTP request and its response."""

    record: RequestRecord = field(default_factory=RequestRecord)
    timings: Timings = field(default_factory=Timings)
    """The latest that a tokenizer has sent."""
    includes_timings: bool = False
    """Whether the client has asked for the timings in the body."""
    makes_several_calls: bool = False
    is_logged_by_tokenizer: bool = False
    has_tokenizer_error: bool = False
    start_keepalives: Callable[[], None] = lambda: None
    """Called by a route whose response will be server-sent events, before it waits for the first."""

    def route_for_tokenizer(self) -> str:
        """Returns the value of `HTTP_ROUTE_HEADER`."""
        return LOGGED_BY_GATEWAY if self.makes_several_calls else self.record.route

    def seconds(self) -> dict[str, float]:
        """Returns the time so far of each phase. "gateway" is what the tokenizer's leave of the "total"."""
        total = time.monotonic() - self.record.timeline.start_time
        phases = {name: getattr(self.timings, name) for name in _PHASE_NAMES}
        # A tokenizer's refusal carries no timings, so its time cannot be told from the gateway's.
        gateway = 0 if self.has_tokenizer_error else max(total - self.timings.total, 0)
        return phases | {"gateway": gateway, "total": total}


_current_exchange: ContextVar[Exchange] = ContextVar("exchange")


def current_exchange() -> Exchange:
    """Returns the current request's exchange or, outside a request, one that nobody reads."""
    return _current_exchange.get(None) or Exchange()


def timings_field() -> dict[str, Any]:
    """Returns the field `timings` for a body or a stream's last event, or none if it was not asked for."""
    exchange = current_exchange()
    if not exchange.includes_timings:
        return {}
    timings = {f"{name}_ms": round(1000 * seconds, 2) for name, seconds in exchange.seconds().items()}
    timings["encoder_items"] = exchange.timings.encoder_items
    timings["encoder_cache_hits"] = exchange.timings.encoder_cache_hits
    return {"timings": timings}


class ExchangeMiddleware:
    """Starts each request's exchange, adds Server-Timing, and logs the request unless a tokenizer has."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._logs_requests = settings.logs_requests(over_http=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_websocket = scope["type"] == "websocket"
        method = "WebSocket" if is_websocket else scope["method"]
        record = start_record(f"{method} {quote(scope['path'], errors='replace')}")
        exchange = Exchange(record, makes_several_calls=is_websocket)
        _current_exchange.set(exchange)
        traceparent = Headers(scope=scope).get("traceparent")
        if traceparent and not trace.get_current_span().get_span_context().is_valid:
            # The caller's trace id belongs in the log even if no spans are exported.
            context.attach(propagate.extract({"traceparent": traceparent}))
        status = ABANDONED_STATUS
        is_complete = is_websocket

        async def send_with_timings(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"].endswith("response.start"):
                status = message["status"]
                if method == "POST":
                    message["headers"] = [*message.get("headers", ()), _server_timing(exchange)]
            elif message["type"] == "websocket.accept":
                status = 101
            elif message["type"] == "websocket.close" and status != 101:
                status = 403
            elif message["type"] == "http.response.body":
                is_complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_with_timings)
        except Exception as error:
            status = 500
            is_complete = True
            record.error = unexpected(error).message
            raise
        finally:
            has_own_error = bool(record.error) and not exchange.has_tokenizer_error
            is_quiet = scope["path"].endswith(_POLLED_PATHS) and status != 404
            if (
                self._logs_requests
                and not is_quiet
                and (has_own_error or not exchange.is_logged_by_tokenizer)
            ):
                log_request(
                    record, status if is_complete or record.error else ABANDONED_STATUS, exchange.seconds()
                )


def _server_timing(exchange: Exchange) -> tuple[bytes, bytes]:
    entries = [f"{name};dur={1000 * seconds:.2f}" for name, seconds in exchange.seconds().items() if seconds]
    timings = exchange.timings
    if timings.encoder_items:
        entries.append(f'encoder_cache;desc="{timings.encoder_cache_hits} of {timings.encoder_items}"')
    return SERVER_TIMING_HEADER.encode(), ", ".join(entries).encode()
