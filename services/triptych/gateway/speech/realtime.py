"""/v1/realtime. The client's first good event shows whose dialect it speaks."""

import asyncio
import json
import time
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import WebSocket, WebSocketDisconnect

from triptych.core.errors import InvalidRequest, RequestError
from triptych.core.json_text import read_json
from triptych.core.settings import Settings
from triptych.gateway.backends import Backends
from triptych.gateway.speech.link import Json, Link
from triptych.gateway.speech.openai_dialect import OpenAiDialect
from triptych.gateway.speech.vllm_dialect import VllmDialect, is_spoken_in

_SERVER_FAILED = 1011


async def serve_realtime(socket: WebSocket, backends: Backends, settings: Settings) -> None:
    if not _origin_is_allowed(socket, settings):
        return await socket.close()
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    tasks = asyncio.TaskGroup()
    conversation = _Conversation(socket, Link(socket, backends, tasks), settings.max_json_depth)
    try:
        async with tasks:
            await conversation.run()
    except* WebSocketDisconnect:
        pass
    except* RequestError as failures:
        with suppress(WebSocketDisconnect, RuntimeError):
            await conversation.report(failures.exceptions[0], {})  # type: ignore[arg-type]
            await socket.close(_SERVER_FAILED)
    return None


class _Conversation:
    def __init__(self, socket: WebSocket, link: Link, max_json_depth: int) -> None:
        self._socket, self._link, self._max_json_depth = socket, link, max_json_depth
        self._model = socket.query_params.get("model")
        self._openai = OpenAiDialect(link, self._model)
        self._dialect: OpenAiDialect | VllmDialect = self._openai
        self._greeting = self._openai.session_event("session.created")

    async def run(self) -> None:
        """Until the client leaves."""
        await self._link.tell(
            self._greeting | {"id": self._greeting["session"]["id"], "created": int(time.time())}
        )
        is_first = True
        while True:
            event: Json = {}
            try:
                event = await self._receive()
                if is_first and is_spoken_in(event):
                    self._dialect = VllmDialect(self._link, self._model)
                elif is_first and "session" in event:
                    self._dialect = self._openai
                await self._dialect.handle(event)
                is_first = False
            except RequestError as error:
                await self.report(error, event)

    async def report(self, error: RequestError, cause: Json) -> None:
        await self._link.tell(self._dialect.error(error, cause))

    async def _receive(self) -> Json:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        try:
            event = read_json(message.get("text") or "", self._max_json_depth)
        except ValueError as error:
            raise InvalidRequest(f"the event {error}") from None
        if not isinstance(event, dict):
            raise InvalidRequest(f"the event must be a JSON object, not {json.dumps(event):.40}")
        return event


def _origin_is_allowed(socket: WebSocket, settings: Settings) -> bool:
    """Browsers let any page open a WebSocket, whatever CORS says."""
    origin = socket.headers.get("origin", "").lower()
    with suppress(ValueError):
        if not origin or urlsplit(origin).netloc == socket.headers.get("host", "").lower():
            return True
    return bool({"*", origin} & set(settings.allowed_origins))
