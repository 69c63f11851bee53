"""Bounds a request's body. Starlette's own limit answers in plain text, not in OpenAI's envelope."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.limits import MAX_REQUEST_BYTES
from triptych.core.sizes import format_size


class BodyLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            _check(int(Headers(scope=scope).get("content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))
            _check(received)
            return message

        await self._app(scope, receive_within_limit if scope["type"] == "http" else receive, send)


def _check(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"the request is larger than the limit of {format_size(MAX_REQUEST_BYTES)}")
