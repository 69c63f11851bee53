"""Makes a route's gRPC call to a tokenizer, and makes it again on another if the first is lost."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

import grpc

from triptych.core.admission import charged_bytes, record_bytes
from triptych.core.errors import ReplicaLost, RequestError, Unavailable
from triptych.core.limits import LARGE_REQUEST_BYTES
from triptych.gateway.exchange import current_exchange
from triptych.gateway.json_body import copying_large_request
from triptych.gateway.remote_models import RemoteModel
from triptych.rpc.channels import CallOptions
from triptych.rpc.replicas import Replica

StartCall = Callable[[grpc.aio.Channel, CallOptions], Any]
"""A function that starts a gRPC call on a channel and returns the call object."""


def call_with_failover(
    model: RemoteModel, start_call: StartCall, send_requests: Callable[[Any], Awaitable[None]] | None = None
) -> AsyncGenerator[Any]:
    """Calls a tokenizer replica of `model` and yields its responses. A unary call yields one.

    If the replica is unavailable before its first response, the call is made again on another.
    `send_requests` writes the requests of a client-streaming call, once for each attempt.
    """
    # The task is looked up now, because another task may be the one that iterates the generator.
    route_task = asyncio.current_task()
    assert route_task
    exchange = current_exchange()
    is_large = charged_bytes() > LARGE_REQUEST_BYTES and not send_requests

    def start(replica: Replica) -> Any:
        call = start_call(replica.channel, model.call_options())
        exchange.is_logged_by_tokenizer = not exchange.makes_several_calls
        # An HTTP response that is cancelled before it has begun never closes the generator below.
        route_task.add_done_callback(lambda _: call.cancel())
        return call

    async def start_large(replica: Replica) -> Any:
        async with model.large_request_lock:
            async with copying_large_request(charged_bytes()):
                call = start(replica)
                # gRPC serializes the message in a task of its own, which this lets run.
                await asyncio.sleep(0)
            if isinstance(call, grpc.aio.UnaryStreamCall):
                # This returns once the message has been sent, and its copies have been freed.
                # Any error comes again when the responses are read.
                with suppress(grpc.aio.AioRpcError):
                    await call.wait_for_connection()
        return call

    def with_timings_kept(response: Any) -> Any:
        if hasattr(response, "timings") and response.HasField("timings"):
            exchange.timings.CopyFrom(response.timings)
        return response

    async def responses() -> AsyncGenerator[Any]:
        tried: list[Replica] = []
        has_responded = False
        while True:
            replica = await model.choose_replica(tried)
            tried.append(replica)
            call = await start_large(replica) if is_large else start(replica)
            try:
                with replica.track_call(call):
                    if send_requests:
                        await send_requests(call)
                    if isinstance(call, grpc.aio.UnaryUnaryCall):
                        yield with_timings_kept(await call)
                        return
                    async for response in call:
                        has_responded = True
                        yield with_timings_kept(response)
                    return
            except RequestError as error:
                exchange.record.error = error.message
                exchange.has_tokenizer_error = not isinstance(error, ReplicaLost)
                if has_responded or not (
                    isinstance(error, Unavailable) and model.can_fail_over(error, tried)
                ):
                    raise
                exchange.record.error = ""
                exchange.is_logged_by_tokenizer = False

    return responses()


async def call_unary(model: RemoteModel, start_call: StartCall) -> Any:
    """Makes a unary gRPC call with failover, and returns its response."""
    async with aclosing(call_with_failover(model, start_call)) as responses:
        return await anext(responses)


async def call_for_all(model: RemoteModel, start_call: StartCall) -> list[Any]:
    """Makes a streaming gRPC call with failover, and returns all its responses."""
    async with aclosing(call_with_failover(model, start_call)) as stream:
        responses = [response async for response in stream]
    record_bytes(sum(response.ByteSize() for response in responses))
    return responses
