"""Gives every request an id, and every response its X-Request-Id."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.request_ids import HEADER, adopt_request_id


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        header = HEADER.encode(), adopt_request_id(Headers(scope=scope).get(HEADER)).encode()

        async def send_with_id(message: Message) -> None:
            if message["type"].endswith("response.start"):
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        if scope.get("method") == "POST":
            # No such route reads a query, and a key that a client has put there would go into the trace.
            scope["query_string"] = b""
        await self._app(scope, receive, send_with_id)
