"""Keeps a silent stream's connection open through proxies, with comments that clients ignore."""

import asyncio
import json
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.gateway.exchange import current_exchange
from triptych.gateway.sse import SSE_HEADERS, sse_error_event

_HEADERS = [(name.lower().encode(), value.encode()) for name, value in SSE_HEADERS.items()]
_COMMENT = b": keep-alive\n\n"


class KeepaliveMiddleware:
    """Sends a comment whenever a stream has been silent for `interval` seconds.

    The first may have to begin the response. A refusal that comes after that is an error event.
    """

    def __init__(self, app: ASGIApp, interval: float) -> None:
        self._app = app
        self._interval = interval

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        stream = _Stream(send, self._interval)
        current_exchange().start_keepalives = stream.start_keepalives
        try:
            await self._app(scope, receive, stream.send)
        finally:
            stream.stop_keepalives()


class _Stream:
    """One response, which the route and the keep-alive task both write."""

    def __init__(self, send: Send, interval: float) -> None:
        self._send = send
        self._interval = interval
        self._last_send_time = time.monotonic()
        self._task: asyncio.Task[None] | None = None
        self._has_begun = False
        self._is_late_refusal = False

    def start_keepalives(self) -> None:
        self._task = asyncio.create_task(self._send_keepalives())

    def stop_keepalives(self) -> None:
        if self._task:
            self._task.cancel()

    async def send(self, message: Message) -> None:
        self._last_send_time = time.monotonic()
        if message["type"] == "http.response.start":
            if message["status"] != 200:
                self.stop_keepalives()
            if self._has_begun:
                self._is_late_refusal = message["status"] != 200
                return
            self._has_begun = True
        elif not message.get("more_body"):
            self.stop_keepalives()
            if self._is_late_refusal:
                message["body"] = sse_error_event(json.loads(message["body"])).encode()
        await self._send(message)

    async def _send_keepalives(self) -> None:
        while True:
            await asyncio.sleep(self._last_send_time + self._interval - time.monotonic())
            if time.monotonic() - self._last_send_time < self._interval:
                continue
            if not self._has_begun:
                await self.send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await self.send({"type": "http.response.body", "body": _COMMENT, "more_body": True})
