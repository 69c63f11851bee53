"""What every call to our services gets: a key check, admission, a span, its deadline and a true status."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from opentelemetry import propagate
from opentelemetry.trace import SpanKind, StatusCode
from prometheus_client import Counter

from triptych.core.admission import Admission, charge_bytes
from triptych.core.api_keys import ApiKeys
from triptych.core.errors import InternalError, InvalidRequest, RequestError
from triptych.core.request_ids import HEADER, adopt_request_id
from triptych.rpc import channels
from triptych.rpc.status import to_status
from triptych.telemetry.traces import tracer

logger = logging.getLogger(__name__)

_HEALTH = "grpc.health."
_PROBES = ("GetStatus", "GetMetrics", "GetModel")
"""Neither traced nor turned away when the queue is full."""
_QUIET_SECONDS, _LANDING_SECONDS = 0.1, 5
_ERRORS = Counter("triptych_call_errors", "gRPC calls that were refused or failed.", ["type"])


class CallInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, admission: Admission, keys: ApiKeys, echoes_ids: bool) -> None:
        self._admission, self._keys, self._echoes_ids = admission, keys, echoes_ids

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method.lstrip("/")
        if handler is None or method.startswith(_HEALTH):
            return handler
        metadata: dict[str, Any] = dict(handler_call_details.invocation_metadata or ())
        if not method.startswith("triptych.") and self._keys.accept(metadata.get("authorization")):
            return handler

        async def serve(requests: AsyncIterator[Any], context: Any) -> None:
            try:
                self._keys.require(metadata.get("authorization"))
                if method.endswith(_PROBES):
                    return await _call(handler, requests, context)
                with self._admission.admit(), _serving(method, metadata, context) as given_id:
                    if self._echoes_ids:
                        await context.send_initial_metadata([(HEADER, given_id)])
                    await _call(handler, requests, context)
            except RequestError as error:
                _ERRORS.labels(type(error).__name__).inc()
                if handler.request_streaming:
                    await _let_writes_land(context)
                await context.abort_with_status(to_status(error))
            except grpc.aio.InternalError:
                logger.debug("the caller of %s left during a write", method)

        # On the wire every call is a stream. Taken as one, it can be refused before its message is read.
        return grpc.stream_stream_rpc_method_handler(serve, response_serializer=handler.response_serializer)


async def _call(handler: Any, requests: AsyncIterator[bytes], context: Any) -> None:
    def parse(data: bytes) -> Any:
        try:
            return handler.request_deserializer(data)
        except DecodeError as error:
            raise InvalidRequest(f"the message is damaged: {error}") from None

    async def parse_each() -> AsyncIterator[Any]:
        async for data in requests:
            yield parse(data)

    if handler.request_streaming:
        request = parse_each()
    elif (data := await context.read()) is grpc.aio.EOF:
        raise InvalidRequest("the call has no message")
    else:
        charge_bytes(len(data))
        request = parse(data)
        del data
    if not handler.response_streaming:
        await context.write(await (handler.unary_unary or handler.stream_unary)(request, context))
        return
    # gRPC would leave a cancelled generator to the garbage collector, and its work running.
    async with aclosing((handler.unary_stream or handler.stream_stream)(request, context)) as responses:
        async for response in responses:
            await context.write(response)


@contextmanager
def _serving(method: str, metadata: dict[str, Any], context: Any) -> Iterator[str]:
    """Gives the call a deadline, a span and the id that it yields. Hides what an unexpected error says."""
    remaining = context.time_remaining()
    channels.deadline.set(None if remaining is None else time.monotonic() + remaining)
    given_id = adopt_request_id(metadata.get(HEADER))
    attributes = {"rpc.system.name": "grpc", "rpc.method": method, "triptych.request.id": given_id}
    # An error's message may quote the request, so only its kind goes into the trace.
    with tracer.start_as_current_span(
        method,
        propagate.extract(metadata),
        SpanKind.SERVER,
        attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield given_id
        except grpc.aio.InternalError:
            raise
        except Exception as error:
            span.set_status(StatusCode.ERROR)
            span.set_attribute("error.type", type(error).__name__)
            if isinstance(error, RequestError):
                raise
            logger.exception("%s failed for the request %s", method, given_id)
            raise InternalError(f"an unexpected {type(error).__name__}; the server's log has more") from None


async def _let_writes_land(context: Any) -> None:
    """grpc.aio's clients lose a status that meets a write in flight, and report INTERNAL instead."""
    with suppress(TimeoutError, grpc.aio.InternalError):
        async with asyncio.timeout(_LANDING_SECONDS):
            while await asyncio.wait_for(context.read(), _QUIET_SECONDS) is not grpc.aio.EOF:
                pass
