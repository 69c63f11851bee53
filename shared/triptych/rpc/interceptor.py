"""What every call to one of our services gets: admission, a span, its deadline and a true status."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import grpc
from opentelemetry import propagate
from opentelemetry.trace import SpanKind, StatusCode

from triptych.core.errors import InternalError, Overloaded, RequestError
from triptych.rpc import channels
from triptych.rpc.status import to_status
from triptych.telemetry.traces import tracer

logger = logging.getLogger(__name__)

_PROBES = ("GetStatus", "GetModel")
"""Neither traced nor turned away when the queue is full."""
_QUIET_SECONDS, _LANDING_SECONDS = 0.1, 5


class CallInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._calls = 0

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method.lstrip("/")
        if handler is None or not method.startswith("triptych."):
            return handler
        kind = "_".join(
            "stream" if each else "unary" for each in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        async def serve(request: Any, context: Any) -> Any:
            try:
                if method.endswith(_PROBES):
                    return await behaviour(request, context)
                async with self._serving(method, context):
                    if not handler.response_streaming:
                        return await behaviour(request, context)
                    # gRPC would leave a cancelled generator to the garbage collector, and its work running.
                    async with aclosing(behaviour(request, context)) as responses:
                        async for response in responses:
                            await context.write(response)
            except RequestError as error:
                if handler.request_streaming:
                    await _let_writes_land(context)
                await context.abort_with_status(to_status(error))
            except grpc.aio.InternalError:
                logger.debug("the caller of %s left during a write", method)
            return None

        return handler._replace(**{kind: serve})

    @asynccontextmanager
    async def _serving(self, method: str, context: Any) -> AsyncIterator[None]:
        if self._calls >= self._max_calls:
            raise Overloaded(
                f"{self._calls} requests are here already (--max-concurrent-requests); try later"
            )
        remaining = context.time_remaining()
        channels.deadline.set(None if remaining is None else time.monotonic() + remaining)
        parent = propagate.extract(dict(context.invocation_metadata() or ()))
        attributes = {"rpc.system.name": "grpc", "rpc.method": method}
        # An error's message may quote the request, so only its kind goes into the trace.
        with tracer.start_as_current_span(
            method, parent, SpanKind.SERVER, attributes, record_exception=False, set_status_on_exception=False
        ) as span:
            self._calls += 1
            try:
                yield
            except grpc.aio.InternalError:
                raise
            except Exception as error:
                span.set_status(StatusCode.ERROR)
                span.set_attribute("error.type", type(error).__name__)
                if isinstance(error, RequestError):
                    raise
                logger.exception("%s failed", method)
                raise InternalError(
                    f"an unexpected {type(error).__name__}; the server's log has more"
                ) from None
            finally:
                self._calls -= 1


async def _let_writes_land(context: Any) -> None:
    """grpc.aio's clients lose a status that meets a write in flight, and report INTERNAL instead."""
    with suppress(TimeoutError, grpc.aio.InternalError):
        async with asyncio.timeout(_LANDING_SECONDS):
            while await asyncio.wait_for(context.read(), _QUIET_SECONDS) is not grpc.aio.EOF:
                pass
