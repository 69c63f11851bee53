"""Stops a request's handler as soon as its client hangs up, and tells a client when the server does."""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.errors import Unavailable
from triptych.gateway.errors import envelope, error_response
from triptych.gateway.events import event

_CUT_OFF = Unavailable("the server is stopping, and this request outlasted --drain-timeout")


class CancelOnHangup:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        watcher: asyncio.Future[Message] | None = None
        answered, start = False, dict[str, Any]()

        def hang_up(_: object) -> None:
            # The server also reports a disconnect once the response is complete.
            if not answered:
                handler.cancel()

        async def receive_then_watch() -> Message:
            nonlocal watcher
            if watcher:
                return await asyncio.shield(watcher)
            message = await receive()
            if not message.get("more_body"):
                # After the body, only a disconnect can come.
                watcher = asyncio.ensure_future(receive())
                watcher.add_done_callback(hang_up)
            return message

        async def send_and_note(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            if message["type"] == "http.response.start":
                start.update(message)
            await send(message)

        handler = asyncio.ensure_future(self._app(scope, receive_then_watch, send_and_note))
        try:
            await handler
        except asyncio.CancelledError:
            if answered or (watcher and watcher.done()):
                pass
            elif not start:
                await error_response(_CUT_OFF)(scope, receive, send)
            elif dict(start["headers"]).get(b"content-type", b"").startswith(b"text/event-stream"):
                await send({"type": "http.response.body", "body": event(envelope(_CUT_OFF)).encode()})
        finally:
            if watcher:
                watcher.cancel()
        return None
