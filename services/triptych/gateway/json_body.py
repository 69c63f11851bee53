"""Reads, parses and validates a JSON body within the limits, and off the event loop unless it is small."""

import asyncio
import codecs
import contextvars
import functools
import io
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute

from triptych.core.admission import charge_bytes, charged_bytes
from triptych.core.errors import InvalidRequest, RequestError
from triptych.core.json_text import check_json_limits, read_json
from triptych.core.limits import LARGE_REQUEST_BYTES, MAX_JSON_VALUES, PARSED_VALUE_BYTES
from triptych.core.sizes import KIB
from triptych.gateway.errors import BodyReadError
from triptych.gateway.exchange import current_exchange
from triptych.gateway.protocol import OpenAIBaseModel

Result = TypeVar("Result")

_SMALL_REQUEST_BYTES = 64 * KIB
"""Up to this size a request takes a few milliseconds, which it may spend on the event loop."""

# Parsing holds the GIL, so more threads would only take turns from the loop, and hold more copies at once.
_MEDIUM_POOL = ThreadPoolExecutor(1, thread_name_prefix="medium")
_LARGE_POOL = ThreadPoolExecutor(1, thread_name_prefix="large")
_LARGE_COPY_LOCK = asyncio.Lock()
_PAUSE_SECONDS_PER_BYTE = 1e-9
"""About how long one copy of a request holds the GIL."""


@asynccontextmanager
async def copying_large_request(num_bytes: int) -> AsyncIterator[None]:
    """Runs one such block at a time, each after a pause in which other requests are served.

    Parsing or serializing a large request holds the GIL for some tenths of a second, which must not add up.
    """
    async with _LARGE_COPY_LOCK:
        await asyncio.sleep(num_bytes * _PAUSE_SECONDS_PER_BYTE)
        yield


async def run_by_size(function: Callable[..., Result], *args: Any, num_bytes: int | None = None) -> Result:
    """Calls `function(*args)` at once if the input is small, and else on the thread for inputs of its size.

    So an ordinary request never waits for a large one. The default size is that of the current request.
    """
    if num_bytes is None:
        num_bytes = charged_bytes()
    if num_bytes <= _SMALL_REQUEST_BYTES:
        return function(*args)
    loop = asyncio.get_running_loop()
    call = functools.partial(contextvars.copy_context().run, function, *args)
    if num_bytes <= LARGE_REQUEST_BYTES:
        return await loop.run_in_executor(_MEDIUM_POOL, call)
    async with copying_large_request(num_bytes):
        return await loop.run_in_executor(_LARGE_POOL, call)


class BoundedJsonRoute(APIRoute):
    """A route whose body is an `OpenAIBaseModel`, which FastAPI would otherwise build on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        assert self.body_field
        body_class: Any = self.body_field.field_info.annotation

        async def bounded_handler(request: Request) -> Response:
            return await handler(_BoundedJsonRequest(request, body_class))

        return bounded_handler


class _BoundedJsonRequest(Request):
    """A request whose `json()` returns the validated model. FastAPI calls `body()`, and then `json()`."""

    def __init__(self, request: Request, body_class: type[OpenAIBaseModel]) -> None:
        super().__init__(request.scope, request.receive)
        self._body_class = body_class
        self._buffer = io.BytesIO()

    async def body(self) -> bytes:
        """Receives the body, and returns only its first byte, since FastAPI keeps that until the end."""
        values_left = MAX_JSON_VALUES
        async for chunk in self.stream():
            self._buffer.write(chunk)
            # This also counts the punctuation inside strings, which does no harm to an estimate.
            num_values = min(sum(map(chunk.count, b",[{")), values_left)
            values_left -= num_values
            try:
                charge_bytes(num_values * PARSED_VALUE_BYTES)
            except RequestError as error:
                raise BodyReadError(error) from None
        self._buffer.seek(0)
        return self._buffer.read(1)

    async def json(self) -> OpenAIBaseModel:
        result = await run_by_size(self._parse_and_validate)
        if isinstance(result, RequestError):
            raise BodyReadError(result)
        current_exchange().includes_timings = bool(getattr(result, "include_timings", False))
        return result

    def _parse_and_validate(self) -> OpenAIBaseModel | RequestError:
        try:
            return self._body_class.from_json_value(self._parse())
        except RequestError as error:
            # The error's traceback would keep the whole body alive.
            return type(error)(error.message, error.param)

    def _parse(self) -> Any:
        """Parses the body and frees it. Raises `InvalidRequest` if it is not JSON or is over a limit."""
        with self._buffer:
            body = self._buffer.getvalue()
        max_depth = self.app.state.max_json_depth
        encoding = json.detect_encoding(body)
        try:
            if len(body) > LARGE_REQUEST_BYTES and encoding.startswith("utf-8"):
                return _read_large_json(body.removeprefix(codecs.BOM_UTF8), max_depth)
            return read_json(body.decode(encoding), max_depth)
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"the body is not JSON: byte {error.start} is not valid UTF-8") from None
        except ValueError as error:
            raise InvalidRequest(f"the body {error}") from None


def _read_large_json(body: bytes, max_depth: int) -> Any:
    """Like `read_json`, without decoding the body: one emoji would make that copy four times its size."""
    check_json_limits(body, max_depth)
    try:
        return pydantic_core.from_json(body)
    except ValueError as error:
        raise ValueError(f"is not JSON: {error}") from None
