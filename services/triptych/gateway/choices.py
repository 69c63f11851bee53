"""Returns a `Generation` in OpenAI's format of choices, as one JSON body or as server-sent events."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Protocol

from fastapi.responses import Response

from triptych.core.errors import RequestError
from triptych.core.request_ids import request_id
from triptych.core.sizes import KIB
from triptych.gateway.errors import error_body
from triptych.gateway.exchange import timings_field
from triptych.gateway.generation import Generation
from triptych.gateway.generation_params import GenerationParams, StreamOptions
from triptych.gateway.json_response import json_response
from triptych.gateway.protocol import JsonObject
from triptych.gateway.sse import SSE_DONE, sse_event, sse_response
from triptych.v1 import inference_pb2
from triptych.v1.inference_pb2 import FinishReason, GenerateResponse, Usage

_LARGE_WRITE_BYTES = 64 * KIB
"""The size from which a stream's first chunks, which may each echo a prompt, are not held for one write."""
_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
    inference_pb2.FINISH_REASON_REPETITION: "repetition",
}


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
