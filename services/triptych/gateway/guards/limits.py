"""Bounds the requests in the gateway and their bodies, before the memory is taken."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.admission import Admission, charge, require_room
from triptych.core.errors import Overloaded, RequestError, TooLarge
from triptych.core.sizes import format_size
from triptych.gateway.errors import Refusal, error_response

SILENCE_SECONDS = 60
"""A client that stops in the middle of its body must not keep its place."""


class Limits:
    def __init__(self, app: ASGIApp, admission: Admission, max_body_bytes: int) -> None:
        self._app, self._admission, self._max_body_bytes = app, admission, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        received, complete = 0, False

        async def receive_within_limits() -> Message:
            nonlocal received, complete
            if complete:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), SILENCE_SECONDS)
                size, complete = len(message.get("body", b"")), not message.get("more_body")
                received += size
                self._require_size(received)
                # Only what has come is counted, or a few idle connections could claim it all.
                charge(size)
            except TimeoutError:
                raise HTTPException(408, f"nothing of the body came for {SILENCE_SECONDS} s") from None
            except RequestError as error:
                raise Refusal(error) from None
            return message

        try:
            with self._admission.admit():
                self._require_size(declared := int(Headers(scope=scope).get("content-length", 0)))
                require_room(declared)
                await self._app(scope, receive_within_limits, send)
        except (Overloaded, TooLarge) as error:
            await error_response(error)(scope, receive, send)
        return None

    def _require_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise TooLarge(
                f"the request is larger than {format_size(self._max_body_bytes)} (--max-request-bytes)"
            )
