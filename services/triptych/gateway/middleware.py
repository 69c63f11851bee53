"""What an HTTP request passes through before its route, in the order of this file.

The middleware gives it an id, counts its response, checks its API key, admits it within the limits on
requests and bytes, and cancels it if the client disconnects. `json_body` then parses its body.
"""

import asyncio
from collections.abc import Sequence

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.admission import Admission, charge_bytes, check_queued_bytes
from triptych.core.api_keys import ApiKeys
from triptych.core.errors import (
    Overloaded,
    RequestError,
    TooLarge,
    Unauthenticated,
    Unavailable,
    drop_tracebacks,
)
from triptych.core.request_ids import REQUEST_ID_HEADER, adopt_request_id
from triptych.core.settings import Settings
from triptych.core.sizes import MIB, format_size
from triptych.gateway.errors import BodyReadError, error_body, error_response
from triptych.gateway.sse import sse_error_event

_API_KEY_SUBPROTOCOL = "openai-insecure-api-key."
"""The prefix of the WebSocket subprotocol that carries an API key, since browsers cannot set its headers."""
_BODY_IDLE_SECONDS = 60
"""How long a client may pause in the middle of its body before it loses its place among the requests."""
_FORM_FIELDS_BYTES = 1 * MIB
"""The allowance for the form fields beside an uploaded file. The tokenizer checks the file's exact size."""
_DRAIN_TIMEOUT_ERROR = Unavailable("the server is stopping, and this request outlasted --drain-timeout")

_RESPONSES = Counter("triptych_http_responses", "Responses to POST requests.", ["status"])


class RequestIdMiddleware:
    """Gives every request an id, the client's own if it is usable, and returns it as X-Request-Id."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = adopt_request_id(Headers(scope=scope).get(REQUEST_ID_HEADER))
        header = (REQUEST_ID_HEADER.encode(), request_id.encode())

        async def send_with_id(message: Message) -> None:
            # The suffix also matches the HTTP response that refuses a WebSocket.
            if message["type"].endswith("response.start"):
                message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        if scope.get("method") == "POST":
            # No POST route reads the query, and an API key that a client put there would go into the trace.
            scope["query_string"] = b""
        await self._app(scope, receive, send_with_id)


class ResponseCountMiddleware:
    """Counts the responses to POST requests by status, for /metrics."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                _RESPONSES.labels(message["status"]).inc()
            await send(message)

        is_post = scope.get("method") == "POST"
        await self._app(scope, receive, send_and_count if is_post else send)


class AuthenticationMiddleware:
    """Answers 401 to a request without a valid API key, on every path but the public ones."""

    def __init__(self, app: ASGIApp, keys: ApiKeys, public_paths: Sequence[str], root_path: str) -> None:
        self._app = app
        self._keys = keys
        self._public_paths = {*public_paths, *(root_path + path for path in public_paths)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self._public_paths:
            try:
                self._keys.require(_get_authorization(scope))
            except Unauthenticated as error:
                await error_response(error, scope["path"])(scope, receive, send)
                return
        await self._app(scope, receive, send)


def _get_authorization(scope: Scope) -> str | None:
    """Returns a request's Authorization header, or the like of a key in x-api-key or a subprotocol."""
    for subprotocol in scope.get("subprotocols", ()):
        if subprotocol.startswith(_API_KEY_SUBPROTOCOL):
            return f"Bearer {subprotocol.removeprefix(_API_KEY_SUBPROTOCOL)}"
    headers = Headers(scope=scope)
    if "x-api-key" in headers and "authorization" not in headers:
        return f"Bearer {headers['x-api-key']}"
    return headers.get("authorization")


class AdmissionMiddleware:
    """Limits the number of POST requests and WebSockets, and the bytes of bodies, before they take memory."""

    def __init__(self, app: ASGIApp, admission: Admission, settings: Settings) -> None:
        self._app = app
        self._admission = admission
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        is_upload = "/v1/audio/" in scope["path"] and headers.get("content-type", "").startswith("multipart/")
        received_bytes = 0
        # A WebSocket counts as a request, but has no body.
        is_body_complete = scope["type"] == "websocket"

        async def receive_within_limits() -> Message:
            nonlocal received_bytes, is_body_complete
            if is_body_complete:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), _BODY_IDLE_SECONDS)
                is_body_complete = not message.get("more_body")
                num_bytes = len(message.get("body", b""))
                received_bytes += num_bytes
                self._check_body_size(received_bytes, is_upload)
                # Only bytes that have arrived are charged, or a few idle connections could claim the budget.
                charge_bytes(num_bytes)
            except TimeoutError:
                raise HTTPException(408, f"nothing of the body came for {_BODY_IDLE_SECONDS} s") from None
            except RequestError as error:
                raise BodyReadError(error) from None
            return message

        try:
            with self._admission.admit():
                content_length = int(headers.get("content-length", 0))
                self._check_body_size(content_length, is_upload)
                check_queued_bytes(content_length)
                await self._app(scope, receive_within_limits, send)
        except (Overloaded, TooLarge) as error:
            await error_response(error, scope["path"])(scope, receive, send)

    def _check_body_size(self, num_bytes: int, is_upload: bool) -> None:
        """Raises `TooLarge` if a body is over the limit for audio uploads, or that for other requests."""
        if is_upload:
            num_bytes -= _FORM_FIELDS_BYTES
            limit = self._settings.max_audio_bytes
            flag = "--max-audio-bytes"
        else:
            limit = self._settings.max_request_bytes
            flag = "--max-request-bytes"
        if num_bytes > limit:
            raise TooLarge(f"the request is larger than {format_size(limit)} ({flag})")


class CancellationMiddleware:
    """Cancels a route as soon as its client disconnects, and sends an error if a shutdown cancels it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        disconnect: asyncio.Future[Message] | None = None
        response_start: Message | None = None
        is_response_complete = False

        def on_disconnect(_: object) -> None:
            # The server also reports a disconnect once the response is complete.
            if not is_response_complete:
                route_task.cancel()

        async def receive_then_listen_for_disconnect() -> Message:
            nonlocal disconnect
            if disconnect:
                return await asyncio.shield(disconnect)
            message = await receive()
            if not message.get("more_body"):
                # After the body, the only message that can come is the disconnect.
                disconnect = asyncio.ensure_future(receive())
                disconnect.add_done_callback(on_disconnect)
            return message

        async def send_and_record(message: Message) -> None:
            nonlocal response_start, is_response_complete
            if message["type"] == "http.response.start":
                response_start = message
            is_response_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        route_task = asyncio.ensure_future(
            self._app(scope, receive_then_listen_for_disconnect, send_and_record)
        )
        try:
            await route_task
        except asyncio.CancelledError as error:
            drop_tracebacks(error)
            if is_response_complete or (disconnect and disconnect.done()):
                return
            # The client is still waiting, so it was the server that cancelled the request.
            if response_start is None:
                await error_response(_DRAIN_TIMEOUT_ERROR, scope["path"])(scope, receive, send)
            elif _is_event_stream(response_start):
                event = sse_error_event(error_body(_DRAIN_TIMEOUT_ERROR, scope["path"]))
                await send({"type": "http.response.body", "body": event.encode()})
        finally:
            if disconnect:
                disconnect.cancel()


def _is_event_stream(response_start: Message) -> bool:
    content_type = Headers(raw=response_start["headers"]).get("content-type", "")
    return content_type.startswith("text/event-stream")
