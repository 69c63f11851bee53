"""Reads JSON bodies within the limits on depth and values, and large ones off the event loop."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from triptych.core.errors import InvalidRequest
from triptych.core.json_text import read_json
from triptych.core.sizes import KIB
from triptych.gateway.errors import Refusal

_SMALL_BYTES = 64 * KIB


class _BoundedRequest(Request):
    async def json(self) -> Any:
        body, max_depth = await self.body(), self.app.state.max_json_depth
        return (
            _read(body, max_depth)
            if len(body) < _SMALL_BYTES
            else await asyncio.to_thread(_read, body, max_depth)
        )


def _read(body: bytes, max_depth: int) -> Any:
    try:
        return read_json(body.decode(json.detect_encoding(body)), max_depth)
    except UnicodeDecodeError as error:
        raise Refusal(
            InvalidRequest(f"the body is not JSON: byte {error.start} is not valid UTF-8")
        ) from None
    except ValueError as error:
        raise Refusal(InvalidRequest(f"the body {error}")) from None


class BoundedJsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded
