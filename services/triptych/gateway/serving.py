"""Makes a route's gRPC call to a tokenizer, and returns the answer as one JSON body or as server-sent events.

`call_with_failover` and `Generation` know no HTTP format, so any API dialect that can build a
`GenerateRequest` can use them. `create_response` puts a `Generation` in OpenAI's format of choices.
"""

import asyncio
import functools
import itertools
import json
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Protocol

import grpc
from fastapi.responses import Response, StreamingResponse

from triptych.core.admission import charge_bytes, charged_bytes, record_bytes
from triptych.core.errors import ReplicaLost, RequestError, TooLarge, Unavailable, renaming_params
from triptych.core.limits import LARGE_REQUEST_BYTES, MAX_RESPONSE_BYTES
from triptych.core.request_ids import request_id
from triptych.core.sizes import KIB, format_size
from triptych.core.streams import merge
from triptych.gateway.errors import error_body
from triptych.gateway.exchange import current_exchange, timings_field
from triptych.gateway.generation_params import GenerationParams, StreamOptions
from triptych.gateway.json_body import copying_large_request
from triptych.gateway.json_response import json_response
from triptych.gateway.protocol import JsonObject
from triptych.gateway.remote_models import RemoteModel
from triptych.rpc.channels import CallOptions
from triptych.rpc.replicas import Replica
from triptych.v1 import inference_pb2
from triptych.v1.inference_pb2 import FinishReason, GenerateRequest, GenerateResponse, Usage
from triptych.v1.inference_pb2_grpc import InferenceServiceStub

StartCall = Callable[[grpc.aio.Channel, CallOptions], Any]
"""A function that starts a gRPC call on a channel and returns the call object."""

SSE_DONE = "data: [DONE]\n\n"
"""The server-sent event that ends a successful stream."""
SSE_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    # These two stop proxies from buffering.
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_LARGE_WRITE_BYTES = 64 * KIB
"""The size from which a stream's first chunks, which may each echo a prompt, are not held for one write."""
UNENFORCED_KEYWORDS_HEADER = "x-unenforced-keywords"
"""The response header that names the keywords of the request's JSON Schemas which are not enforced."""
_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
    inference_pb2.FINISH_REASON_REPETITION: "repetition",
}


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


class Generation:
    """The `Generate` calls of one HTTP request, one for each prompt. Read it by `stream` or by `collect`.

    Choices are numbered across the calls: prompt `p` has the indices from `p * n` to `p * n + n - 1`.
    """

    def __init__(
        self, model: RemoteModel, requests: Sequence[GenerateRequest], param_names: Mapping[str, str]
    ) -> None:
        """`param_names` maps gRPC field names to the HTTP parameters that an error should name instead."""
        # The HTTP body was charged as it arrived, which covers the first request but not the copies.
        charge_bytes(sum(request.ByteSize() for request in requests[1:]))
        self.model_name = requests[0].model or model.name
        self._choices_per_prompt = requests[0].sampling.n or 1
        self.num_choices = len(requests) * self._choices_per_prompt
        self.unenforced_keywords: list[str] = []
        """As in `GenerateResponse`, with the HTTP parameters' names. It is known from the first delta on."""
        self._param_names = param_names
        self._usage_by_prompt: dict[int, Usage] = {}
        self._exchange = current_exchange()
        self._exchange.makes_several_calls |= len(requests) > 1
        self._calls = [
            call_with_failover(model, functools.partial(_start_generate, request)) for request in requests
        ]

    async def stream(self) -> AsyncIterator[GenerateResponse]:
        """Waits for every prompt's first delta, then returns an iterator over all the deltas.

        Waiting lets a refused prompt get its own HTTP status, and not a 200 with an error event.
        """
        self._exchange.start_keepalives()
        deltas = self._merged_deltas()
        first_deltas = []
        while len(self._usage_by_prompt) < len(self._calls):
            first_deltas.append(await anext(deltas))

        async def all_deltas() -> AsyncGenerator[GenerateResponse]:
            for delta in first_deltas:
                yield delta
            async for delta in deltas:
                yield delta

        return all_deltas()

    async def collect(self) -> Iterator[GenerateResponse]:
        """Waits for the calls to end, and returns each choice as one message, in the order of the indices.

        Raises `TooLarge` if the answer is over `MAX_RESPONSE_BYTES`.
        """
        # Serialized, log-probabilities take a quarter of the memory.
        serialized: defaultdict[int, bytearray] = defaultdict(bytearray)
        texts: defaultdict[int, list[str]] = defaultdict(list)
        reasonings: defaultdict[int, list[str]] = defaultdict(list)
        num_bytes = 0
        async with aclosing(self._merged_deltas()) as deltas:
            async for delta in deltas:
                data = delta.SerializeToString()
                num_bytes += len(data)
                if num_bytes > MAX_RESPONSE_BYTES:
                    limit = format_size(MAX_RESPONSE_BYTES)
                    raise TooLarge(f"the answer is larger than {limit}, so it must be streamed", "stream")
                record_bytes(len(data))
                serialized[delta.index] += data
                if delta.text:
                    texts[delta.index].append(delta.text)
                if delta.reasoning:
                    reasonings[delta.index].append(delta.reasoning)

        def join_deltas(index: int) -> GenerateResponse:
            # Parsing joined messages appends their repeated fields, but keeps only the last of each text.
            choice = GenerateResponse.FromString(bytes(serialized.pop(index)))
            choice.text = "".join(texts.pop(index, ()))
            choice.reasoning = "".join(reasonings.pop(index, ()))
            return choice

        return map(join_deltas, sorted(serialized))

    def usage(self) -> Usage:
        """Returns the token counts so far, summed over the prompts."""
        usages = self._usage_by_prompt.values()
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in usages),
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            cached_tokens=sum(usage.cached_tokens for usage in usages),
            reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
        )

    def with_headers(self, response: Response) -> Response:
        """Adds to an HTTP response the headers that the first delta has called for."""
        if self.unenforced_keywords:
            response.headers[UNENFORCED_KEYWORDS_HEADER] = ", ".join(self.unenforced_keywords)
        return response

    def _merged_deltas(self) -> AsyncGenerator[GenerateResponse]:
        return merge([self._prompt_deltas(prompt_index) for prompt_index in range(len(self._calls))])

    async def _prompt_deltas(self, prompt_index: int) -> AsyncGenerator[GenerateResponse]:
        """Yields the deltas of one prompt's call with their choices renumbered, and records its usage."""
        with renaming_params(self._param_names):
            async with aclosing(self._calls[prompt_index]) as deltas:
                async for delta in deltas:
                    self._usage_by_prompt[prompt_index] = delta.usage
                    if delta.finish_reason and self._exchange.makes_several_calls:
                        self._exchange.record.counts = _usage_counts(self.usage())
                    if delta.unenforced_keywords:
                        self.unenforced_keywords = list(map(self._rename_field, delta.unenforced_keywords))
                    delta.index += prompt_index * self._choices_per_prompt
                    yield delta

    def _rename_field(self, keyword: str) -> str:
        field, separator, pointer = keyword.partition("#")
        return self._param_names.get(field, field) + separator + pointer


def _usage_counts(usage: Usage) -> dict[str, int]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _start_generate(request: GenerateRequest, channel: grpc.aio.Channel, options: CallOptions) -> Any:
    return InferenceServiceStub(channel).Generate(request, **options)


class ChoiceFormatter(Protocol):
    """The parts of OpenAI's response format in which chat and completions differ.

    A choice's method returns the fields of one entry of `choices`, apart from `index` and `finish_reason`.
    An array that grows with the answer is an iterator, as `json_response` takes it.
    """

    id_prefix: str
    """The start of the response's `id`."""
    response_object: str
    """The `object` field of a response that is not streamed."""
    chunk_object: str
    """The `object` field of a streamed chunk."""

    def format_prompt(self, first_choice: GenerateResponse) -> JsonObject:
        """Returns the fields about the prompt that a whole response has beside its choices."""

    def format_choice(self, choice: GenerateResponse) -> JsonObject:
        """Formats a finished choice."""

    def format_first_delta(self, index: int) -> JsonObject | None:
        """Formats what a streamed choice sends before its first token, or returns None to send nothing."""

    def format_delta(self, delta: GenerateResponse) -> JsonObject:
        """Formats the new text, tool calls and log-probabilities of a streamed choice."""


async def create_response(
    generation: Generation, request: GenerationParams, formatter: ChoiceFormatter
) -> Response:
    """Runs a generation, and returns OpenAI's chat or completion response, streamed if the request asks."""
    common_fields = {
        "id": f"{formatter.id_prefix}-{request_id.get()}",
        "object": formatter.chunk_object if request.stream else formatter.response_object,
        "created": int(time.time()),
        "model": generation.model_name,
    }
    response: Response
    if request.stream:
        deltas = await generation.stream()
        options = request.stream_options or StreamOptions()
        response = sse_response(_stream_chunks(generation, deltas, formatter, common_fields, options))
    else:
        response = await _full_response(generation, formatter, common_fields)
    return generation.with_headers(response)


async def _full_response(
    generation: Generation, formatter: ChoiceFormatter, common_fields: JsonObject
) -> Response:
    """Waits for every choice to finish, and returns them in one JSON body."""
    choices = await generation.collect()
    first_choice = next(choices)
    entries = (
        _choice_entry(choice.index, formatter.format_choice(choice), choice.finish_reason)
        for choice in itertools.chain([first_choice], choices)
    )
    body = common_fields | {"choices": entries, "usage": _format_usage(generation.usage())}
    return json_response(body | formatter.format_prompt(first_choice))


async def _stream_chunks(
    generation: Generation,
    deltas: AsyncIterator[GenerateResponse],
    formatter: ChoiceFormatter,
    common_fields: JsonObject,
    options: StreamOptions,
) -> AsyncGenerator[str]:
    """Yields the chunks of a streamed response as server-sent events. A delta's chunks go in one write."""

    def chunk(index: int, fields: JsonObject, finish_reason: FinishReason.ValueType | None = None) -> str:
        body = common_fields | {"choices": [_choice_entry(index, fields, finish_reason)]}
        if options.include_usage:
            body["usage"] = _format_usage(generation.usage()) if options.continuous_usage_stats else None
        return sse_event(body)

    unsent = ""
    for index in range(generation.num_choices):
        if first_delta := formatter.format_first_delta(index):
            unsent += chunk(index, first_delta)
        if len(unsent) > _LARGE_WRITE_BYTES:
            yield unsent
            unsent = ""
            await asyncio.sleep(0)
    try:
        async for delta in deltas:
            has_logprobs = delta.logprobs or delta.prompt_logprobs
            if delta.text or delta.reasoning or delta.tool_calls or has_logprobs:
                unsent += chunk(delta.index, formatter.format_delta(delta))
            if delta.finish_reason:
                empty_delta = formatter.format_delta(GenerateResponse(index=delta.index))
                unsent += chunk(delta.index, empty_delta, delta.finish_reason)
            if unsent:
                yield unsent
                unsent = ""
            if has_logprobs:
                # Deltas that have queued up come without a wait, and these are slow to format.
                await asyncio.sleep(0)
    except RequestError as error:
        yield sse_event(error_body(error))
        return
    totals = {"usage": _format_usage(generation.usage())} if options.include_usage else {}
    totals |= timings_field()
    yield (sse_event(common_fields | {"choices": []} | totals) if totals else "") + SSE_DONE


def _choice_entry(index: int, fields: JsonObject, finish_reason: FinishReason.ValueType | None) -> JsonObject:
    reason_name = _FINISH_REASONS.get(finish_reason) if finish_reason else None
    return {"index": index, **fields, "finish_reason": reason_name}


def _format_usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def sse_event(data: JsonObject) -> str:
    """Formats a JSON object, whose arrays may be iterators, as one server-sent event."""
    # The JSON is ASCII only, because some clients split lines at U+2028 and the like.
    return f"data: {json.dumps(data, separators=(',', ':'), default=list)}\n\n"


def named_sse_event(data: JsonObject) -> str:
    """Formats a server-sent event that is named after its `type`."""
    return f"event: {data['type']}\n{sse_event(data)}"


def sse_error_event(body: JsonObject) -> str:
    """Formats an error's body as an event, which has a name in Anthropic's dialect."""
    return named_sse_event(body) if "type" in body else sse_event(body)


def sse_response(events: AsyncIterator[str]) -> StreamingResponse:
    """Returns a response that streams server-sent events."""
    return StreamingResponse(events, headers=SSE_HEADERS)
