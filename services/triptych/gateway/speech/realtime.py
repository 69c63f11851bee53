"""The WebSocket /v1/realtime, which reads a client's events and hands them to OpenAI's or vLLM's handler."""

import asyncio
import time
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import WebSocket, WebSocketDisconnect, status

from triptych.core.admission import holding_chunk
from triptych.core.errors import InvalidRequest, RequestError, invalid
from triptych.core.json_text import read_json
from triptych.core.settings import Settings
from triptych.gateway.json_body import run_by_size
from triptych.gateway.protocol import JsonObject
from triptych.gateway.remote_models import RemoteModels
from triptych.gateway.speech.connection import RealtimeConnection
from triptych.gateway.speech.openai_events import OpenAIEventHandler
from triptych.gateway.speech.vllm_events import VllmEventHandler, is_vllm_event

_COPIES_OF_EVENT = 2
"""An event's audio is held as base64 and as samples until the tokenizer has taken it."""


async def serve_realtime(websocket: WebSocket, models: RemoteModels, settings: Settings) -> None:
    """Serves one WebSocket until the client disconnects or its live gRPC call fails."""
    if not _is_origin_allowed(websocket, settings):
        await websocket.close()
        return
    subprotocol = "realtime" if "realtime" in websocket.scope["subprotocols"] else None
    await websocket.accept(subprotocol)
    tasks = asyncio.TaskGroup()
    connection = RealtimeConnection(websocket, tasks)
    dispatcher = _EventDispatcher(websocket, connection, models, settings.max_json_depth)
    try:
        async with tasks:
            tasks.create_task(_raise_on_disconnect(websocket))
            await dispatcher.run()
    except* WebSocketDisconnect:
        pass
    except* RequestError as failures:
        with suppress(WebSocketDisconnect, RuntimeError):
            await dispatcher.send_error(failures.exceptions[0], client_event={})  # type: ignore[arg-type]
            await websocket.close(status.WS_1011_INTERNAL_ERROR)


async def _raise_on_disconnect(websocket: WebSocket) -> None:
    """Ends the session as soon as its client has left, though minutes of its audio may still be queued."""
    await websocket.state.disconnected.wait()
    raise WebSocketDisconnect


class _EventDispatcher:
    """Passes each client event to OpenAI's or vLLM's handler. The first event that is accepted decides."""

    def __init__(
        self, websocket: WebSocket, connection: RealtimeConnection, models: RemoteModels, max_json_depth: int
    ) -> None:
        self._websocket = websocket
        self._connection = connection
        self._models = models
        self._max_json_depth = max_json_depth
        self._model_name = websocket.query_params.get("model")
        self._openai_handler = OpenAIEventHandler(connection, models, self._model_name)
        self._handler: OpenAIEventHandler | VllmEventHandler = self._openai_handler

    async def run(self) -> None:
        """Handles events until the client disconnects. A bad event gets an error, and the session goes on."""
        await self._send_session_created()
        is_handler_fixed = False
        while True:
            event: JsonObject = {}
            try:
                text = await self._receive_text()
                with holding_chunk(_COPIES_OF_EVENT * len(text)):
                    event = await self._parse_event(text)
                    del text
                    if not is_handler_fixed:
                        self._choose_handler(event)
                    await self._handler.handle_event(event)
                is_handler_fixed = True
            except RequestError as error:
                await self.send_error(error, event)

    async def send_error(self, error: RequestError, client_event: JsonObject) -> None:
        """Sends the current handler's error event. `client_event` is the event that caused it, or empty."""
        await self._connection.send_event(self._handler.error_event(error, client_event))

    async def _send_session_created(self) -> None:
        """Sends the first event, which has the fields of both protocols because neither is chosen yet."""
        event = self._openai_handler.session_event("session.created")
        event["id"] = event["session"]["id"]
        event["created"] = int(time.time())
        await self._connection.send_event(event)

    def _choose_handler(self, event: JsonObject) -> None:
        """Switches to the handler that `event` belongs to. An event that both have changes nothing."""
        if is_vllm_event(event):
            self._handler = VllmEventHandler(self._connection, self._models, self._model_name)
        elif "session" in event:
            self._handler = self._openai_handler

    async def _receive_text(self) -> str:
        """Returns the client's next message, or raises `WebSocketDisconnect`."""
        # Events that have queued up come without a wait, and must not keep other connections waiting.
        await asyncio.sleep(0)
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        return message.get("text") or ""

    async def _parse_event(self, text: str) -> JsonObject:
        """Parses a client event, or raises `InvalidRequest`."""
        try:
            event = await run_by_size(read_json, text, self._max_json_depth, num_bytes=len(text))
        except ValueError as error:
            raise InvalidRequest(f"the event {error}") from None
        if not isinstance(event, dict):
            raise InvalidRequest(f"the event must be a JSON object, not {text[:40]}")
        if not isinstance(event.get("type"), str | None):
            raise invalid("type", "it must be a string")
        return event


def _is_origin_allowed(websocket: WebSocket, settings: Settings) -> bool:
    """Applies `--allowed-origins` to a WebSocket, which browsers let any page open whatever CORS says."""
    origin = websocket.headers.get("origin", "").lower()
    if not origin:
        return True
    with suppress(ValueError):
        if urlsplit(origin).netloc == websocket.headers.get("host", "").lower():
            return True
    return "*" in settings.allowed_origins or origin in settings.allowed_origins
