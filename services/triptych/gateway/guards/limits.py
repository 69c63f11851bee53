"""Bounds the requests in the gateway and their bodies, before the memory is taken."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.admission import Admission, charge_bytes, check_queued_bytes
from triptych.core.errors import Overloaded, RequestError, TooLarge
from triptych.core.settings import Settings
from triptych.core.sizes import MIB, format_size
from triptych.gateway.errors import Refusal, error_response

SILENCE_SECONDS = 60
"""A client that stops in the middle of its body must not keep its place."""
_FORM_BYTES = 1 * MIB
"""Room for the fields beside a file, whose own size the tokenizer checks."""


class Limits:
    def __init__(self, app: ASGIApp, admission: Admission, settings: Settings) -> None:
        self._app, self._admission, self._settings = app, admission, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] != "POST":
            return await self._app(scope, receive, send)
        # A WebSocket takes a place, but has no body.
        received, complete = 0, scope["type"] == "websocket"
        headers = Headers(scope=scope)
        is_upload = "/v1/audio/" in scope["path"] and headers.get("content-type", "").startswith("multipart/")

        async def receive_within_limits() -> Message:
            nonlocal received, complete
            if complete:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), SILENCE_SECONDS)
                size, complete = len(message.get("body", b"")), not message.get("more_body")
                received += size
                self._require_size(received, is_upload)
                # Only what has come is counted, or a few idle connections could claim it all.
                charge_bytes(size)
            except TimeoutError:
                raise HTTPException(408, f"nothing of the body came for {SILENCE_SECONDS} s") from None
            except RequestError as error:
                raise Refusal(error) from None
            return message

        try:
            with self._admission.admit():
                self._require_size(declared := int(headers.get("content-length", 0)), is_upload)
                check_queued_bytes(declared)
                await self._app(scope, receive_within_limits, send)
        except (Overloaded, TooLarge) as error:
            await error_response(error)(scope, receive, send)
        return None

    def _require_size(self, size: int, is_upload: bool) -> None:
        limit, slack, flag = self._settings.max_request_bytes, 0, "--max-request-bytes"
        if is_upload:
            limit, slack, flag = self._settings.max_audio_bytes, _FORM_BYTES, "--max-audio-bytes"
        if size > limit + slack:
            raise TooLarge(f"the request is larger than {format_size(limit)} ({flag})")
