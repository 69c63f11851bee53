"""The server interceptor, which gives every call a key check, admission, a span, a deadline and a status."""

import asyncio
import inspect
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError
from opentelemetry import propagate
from opentelemetry.trace import SpanKind, StatusCode
from prometheus_client import Counter

from triptych.core.admission import Admission, charge_bytes, holding_chunk
from triptych.core.api_keys import ApiKeys
from triptych.core.errors import (
    HTTP_STATUSES,
    InvalidRequest,
    Overloaded,
    RequestError,
    TooLarge,
    drop_tracebacks,
    unexpected,
)
from triptych.core.limits import LARGE_REQUEST_BYTES
from triptych.core.request_ids import REQUEST_ID_HEADER, adopt_request_id
from triptych.core.settings import Settings
from triptych.core.sizes import KIB, format_size
from triptych.rpc.channels import current_deadline
from triptych.rpc.message_limits import check_message
from triptych.rpc.status import code_name, to_status
from triptych.telemetry.request_log import (
    ABANDONED_STATUS,
    HTTP_ROUTE_HEADER,
    LOGGED_BY_GATEWAY,
    current_record,
    log_request,
    start_record,
)
from triptych.telemetry.traces import tracer

logger = logging.getLogger(__name__)

_HEALTH_METHOD_PREFIX = "grpc.health."
_PROBE_METHODS = ("GetStatus", "GetMetrics", "GetModel")
"""The methods that are polled, which are neither traced nor refused when the server is full."""
_MAX_PROBE_BYTES = 64 * KIB
_PAUSE_SECONDS_PER_BYTE = 3e-9
"""About how long a message holds the loop, while it is copied out of gRPC, parsed and searched for URLs."""
_DISCARD_IDLE_SECONDS = 0.1
"""The pause after which a refused client is taken to have stopped writing."""
_DISCARD_TIMEOUT_SECONDS = 5
"""The longest that a refused client's messages are read before it is sent the error."""

_ERRORS = Counter("triptych_call_errors", "gRPC calls that were refused or failed.", ["type"])


class CallInterceptor(grpc.aio.ServerInterceptor):
    """Wraps the handlers of a server, so that a servicer only has to raise `RequestError`s."""

    def __init__(self, admission: Admission, keys: ApiKeys, public_settings: Settings | None = None) -> None:
        """With `public_settings`, each request is logged, and its wait is limited."""
        self._public_settings = public_settings
        self._admission = admission
        self._keys = keys
        self._large_message_lock = asyncio.Lock()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        """Returns the wrapped handler. A health check needs no key."""
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        method = handler_call_details.method.lstrip("/")
        metadata: dict[str, Any] = dict(handler_call_details.invocation_metadata or ())

        async def serve(_: AsyncIterator[bytes], context: Any) -> None:
            try:
                if not _is_probe(method):
                    await self._serve_request(method, handler, metadata, context)
                    return
                if not method.startswith(_HEALTH_METHOD_PREFIX):
                    self._keys.require(metadata.get("authorization"))
                await _run_handler(method, handler, context, self._large_message_lock)
            except RequestError as error:
                _ERRORS.labels(type(error).__name__).inc()
                drop_tracebacks(error)
                if handler.request_streaming:
                    await _discard_requests(context)
                await context.abort_with_status(to_status(error))
            except asyncio.CancelledError as error:
                drop_tracebacks(error)
                raise
            except grpc.aio.InternalError as error:
                drop_tracebacks(error)
                logger.debug("the caller of %s left during a write", method)

        # On the wire every call is a stream. Handled as one, it can be refused before its message is read.
        return grpc.stream_stream_rpc_method_handler(serve, response_serializer=handler.response_serializer)

    async def _serve_request(self, method: str, handler: Any, metadata: dict[str, Any], context: Any) -> None:
        settings = self._public_settings
        with _request_context(method, metadata, context, settings) as request_id:
            self._keys.require(metadata.get("authorization"))
            with self._admission.admit():
                # This also tells the client that its call has been taken up.
                await context.send_initial_metadata([(REQUEST_ID_HEADER, request_id)])
                async with _limiting_queue_time(settings.max_queue_time if settings else None):
                    await _run_handler(method, handler, context, self._large_message_lock)


@asynccontextmanager
async def _limiting_queue_time(seconds: float | None) -> AsyncIterator[None]:
    """Cancels the block, and raises `Overloaded`, if the current request waits that long to start."""
    if not seconds:
        yield
        return
    timeline = current_record().timeline
    try:
        async with asyncio.timeout(None) as timeout:
            timeline.limit_queue_time(timeout, seconds)
            try:
                yield
            finally:
                timeline.limit_queue_time(None)
    except TimeoutError:
        if not timeout.expired():
            raise
        raise Overloaded(
            f"the request could not start within {seconds:g} s (--max-queue-time); try later"
        ) from None


@contextmanager
def _logging_request(method: str, metadata: dict[str, Any], settings: Settings) -> Iterator[None]:
    """Starts a public request's record, and logs it with the status that its client gets."""
    http_route = metadata.get(HTTP_ROUTE_HEADER)
    record = start_record(http_route or method.rpartition(".")[2])
    record.model = settings.model_names[0]
    # A cancellation is not an Exception, so it leaves this value in place.
    statuses = (ABANDONED_STATUS, "CANCELLED")
    try:
        yield
        statuses = (200, "OK")
    except grpc.aio.InternalError:
        raise
    except Exception as error:
        cause = error if isinstance(error, RequestError) else unexpected(error)
        record.error = cause.message
        statuses = (HTTP_STATUSES[type(cause)], code_name(cause))
        del cause
        raise
    finally:
        http_status, grpc_status = statuses
        if http_status == ABANDONED_STATUS:
            record.error = "the client left, or its deadline passed"
        is_logged_by_gateway = http_route == LOGGED_BY_GATEWAY and http_status != 401
        if settings.logs_requests(over_http=bool(http_route)) and not is_logged_by_gateway:
            log_request(record, http_status if http_route else grpc_status, record.timeline.seconds())


def _is_probe(method: str) -> bool:
    """Returns whether a method is a health check, reflection or one of `_PROBE_METHODS`."""
    return not method.startswith("triptych.") or method.endswith(_PROBE_METHODS)


async def _run_handler(
    method_name: str, handler: Any, context: Any, large_message_lock: asyncio.Lock
) -> None:
    """Runs a unary or streaming handler on a call's serialized requests, and writes its responses."""
    request_type = descriptor_pool.Default().FindMethodByName(method_name.replace("/", ".")).input_type

    async def parse(data: bytes) -> Any:
        if len(data) > _MAX_PROBE_BYTES and _is_probe(method_name):
            raise TooLarge(f"the message is too large; this call takes {format_size(_MAX_PROBE_BYTES)}")
        parsed_bytes = await check_message(data, request_type)
        if not handler.request_streaming:
            charge_bytes(parsed_bytes)
        if len(data) > LARGE_REQUEST_BYTES:
            # Several large messages in a row would stall the loop, so other calls get a pause before each.
            async with large_message_lock:
                await asyncio.sleep(len(data) * _PAUSE_SECONDS_PER_BYTE)
        try:
            return handler.request_deserializer(data)
        except DecodeError as error:
            raise InvalidRequest(f"the message is damaged: {error}") from None

    async def parse_stream() -> AsyncIterator[Any]:
        while (data := await context.read()) is not grpc.aio.EOF:
            with holding_chunk(len(data)):
                message = await parse(data)
                del data
                yield message

    async def read_one() -> Any:
        data = await context.read()
        if data is grpc.aio.EOF:
            raise InvalidRequest("the call has no message")
        charge_bytes(len(data))
        return await parse(data)

    request = parse_stream() if handler.request_streaming else await read_one()
    if not handler.response_streaming:
        method = handler.unary_unary or handler.stream_unary
        await context.write(await method(request, context))
        return
    method = handler.unary_stream or handler.stream_stream
    if inspect.iscoroutinefunction(method):
        # The health service's Watch writes its responses itself.
        await method(request, context)
        return
    # gRPC would leave a cancelled call's generator to the garbage collector, with its work still running.
    async with aclosing(method(request, context)) as responses:
        async for response in responses:
            await context.write(response)


@contextmanager
def _request_context(
    method: str, metadata: dict[str, Any], context: Any, public_settings: Settings | None
) -> Iterator[str]:
    """Sets a call's deadline, request id and span for the block, and yields the id.

    An unexpected exception is logged, and raised as an `InternalError` that does not repeat its message.
    """
    remaining_seconds = context.time_remaining()
    current_deadline.set(None if remaining_seconds is None else time.monotonic() + remaining_seconds)
    request_id = adopt_request_id(metadata.get(REQUEST_ID_HEADER))
    # An error's message may quote the request, so only its type goes into the trace.
    with tracer.start_as_current_span(
        method,
        context=propagate.extract(metadata),
        kind=SpanKind.SERVER,
        attributes={"rpc.system.name": "grpc", "rpc.method": method, "triptych.request.id": request_id},
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            with _logging_request(method, metadata, public_settings) if public_settings else nullcontext():
                yield request_id
        except grpc.aio.InternalError:
            # The client left during a write, which is not a failure of the call.
            raise
        except Exception as error:
            span.set_status(StatusCode.ERROR)
            span.set_attribute("error.type", type(error).__name__)
            if isinstance(error, RequestError):
                raise
            logger.exception("%s failed for the request %s", method, request_id)
            raise unexpected(error) from None


async def _discard_requests(context: Any) -> None:
    """Reads and drops a client's messages until it pauses, so that the error status reaches it.

    A grpc.aio client loses a status that arrives during one of its writes, and reports INTERNAL instead.
    """
    with suppress(TimeoutError, grpc.aio.InternalError):
        async with asyncio.timeout(_DISCARD_TIMEOUT_SECONDS):
            while True:
                data = await asyncio.wait_for(context.read(), _DISCARD_IDLE_SECONDS)
                if data is grpc.aio.EOF:
                    return
