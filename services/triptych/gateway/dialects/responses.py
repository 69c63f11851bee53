"""POST /v1/responses: an answer as OpenAI's output items, whole or as a stream of events."""

import itertools
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from triptych.core.errors import RequestError
from triptych.core.request_ids import request_id
from triptych.gateway.dialects.blocks import Block, BlockEvent, Blocks, EventType
from triptych.gateway.dialects.responses_request import ResponsesRequest
from triptych.gateway.exchange import timings_field
from triptych.gateway.generation import Generation
from triptych.gateway.json_body import BoundedJsonRoute, run_by_size
from triptych.gateway.json_response import json_response
from triptych.gateway.protocol import JsonObject
from triptych.gateway.remote_models import get_remote_models
from triptych.gateway.sse import named_sse_event, sse_response
from triptych.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_REPETITION, GenerateResponse

router = APIRouter(route_class=BoundedJsonRoute)

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
_CUT_SHORT_REASONS = (FINISH_REASON_LENGTH, FINISH_REASON_REPETITION)
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "tool_call": "response.function_call_arguments",
}


class ResponseFormatter:
    """Formats one response, and numbers its events."""

    def __init__(self, request: ResponsesRequest, generation: Generation) -> None:
        self._generation = generation
        self._id = secrets.token_hex(12)
        self._sequence_numbers = itertools.count()
        self._common_fields = {
            "id": f"resp_{request_id.get()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model_name,
            "store": False,
        } | _echoed_fields(request)

    def whole(self, blocks: list[Block], *, is_cut_short: bool) -> JsonObject:
        """Returns the finished response. If it is cut short, so is its last item."""
        usage = self._generation.usage()
        output = [self._item(block, is_cut_short=is_cut_short and block is blocks[-1]) for block in blocks]
        return self._response("incomplete" if is_cut_short else "completed") | {
            "output": output,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    async def events(self, deltas: AsyncIterator[GenerateResponse]) -> AsyncGenerator[str]:
        """Yields the stream's server-sent events. A delta's events go in one write."""
        started = self._response("in_progress")
        yield self._event("response.created", response=started) + self._event(
            "response.in_progress", response=started
        )
        blocks = Blocks()
        try:
            async for delta in deltas:
                is_cut_short = delta.finish_reason in _CUT_SHORT_REASONS
                changes = list(blocks.push(delta))
                text = ""
                for change in changes:
                    text += "".join(self._block_events(change, is_cut_short and change is changes[-1]))
                if delta.finish_reason:
                    response = self.whole(blocks.all, is_cut_short=is_cut_short) | timings_field()
                    text += self._event(f"response.{response['status']}", response=response)
                if text:
                    yield text
        except RequestError as error:
            details = {"code": "server_error", "message": error.message}
            yield self._event("response.failed", response=self._response("failed") | {"error": details})

    def _response(self, status: str) -> JsonObject:
        empty: JsonObject = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return self._common_fields | empty | {"status": status}

    def _event(self, name: str, /, **fields: Any) -> str:
        return named_sse_event({"type": name, "sequence_number": next(self._sequence_numbers), **fields})

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block, *, is_cut_short: bool = False, is_empty: bool = False) -> JsonObject:
        status = "in_progress" if is_empty else "incomplete" if is_cut_short else "completed"
        item: JsonObject = {"id": self._item_id(block), "status": status}
        if block.kind == "tool_call":
            arguments = "" if is_empty else block.text
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": arguments,
            }
        item["content"] = [] if is_empty else [_part(block, block.text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _block_events(self, change: BlockEvent, is_cut_short: bool) -> Iterator[str]:
        block = change.block
        has_part = block.kind != "tool_call"
        place: JsonObject = {"output_index": block.index, "item_id": self._item_id(block)}
        if has_part:
            place["content_index"] = 0
        logprobs: JsonObject = {"logprobs": []} if block.kind == "text" else {}
        if change.type is EventType.START:
            item = self._item(block, is_empty=True)
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            if has_part:
                yield self._event("response.content_part.added", **place, part=_part(block, ""))
        elif change.type is EventType.DELTA:
            yield self._event(f"{_TEXT_EVENTS[block.kind]}.delta", **place, **logprobs, delta=change.text)
        else:
            whole = {"text": block.text} if has_part else {"arguments": block.text, "name": block.name}
            yield self._event(f"{_TEXT_EVENTS[block.kind]}.done", **place, **logprobs, **whole)
            if has_part:
                yield self._event("response.content_part.done", **place, part=_part(block, block.text))
            item = self._item(block, is_cut_short=is_cut_short)
            yield self._event("response.output_item.done", output_index=block.index, item=item)


def _part(block: Block, text: str) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _echoed_fields(request: ResponsesRequest) -> JsonObject:
    """Returns the request's fields that a response repeats."""
    names = {"instructions", "max_output_tokens", "reasoning", "temperature", "text", "tools", "top_p"}
    fields = request.model_dump(mode="json", include=names, by_alias=True, exclude_none=True)
    choice: Any = "auto"
    if request.tool_choice:
        is_named = request.tool_choice.type == "function"
        choice = request.tool_choice.model_dump() if is_named else request.tool_choice.type
    defaults = {"tools": [], "text": {"format": {"type": "text"}}}
    return (
        defaults
        | fields
        | {"tool_choice": choice, "parallel_tool_calls": request.parallel_tool_calls is not False}
    )


@router.post("/v1/responses")
async def create_response(request: ResponsesRequest, raw_request: Request) -> Response:
    """Generates a response to a list of input items. Nothing is stored, so those are the whole history."""
    model = get_remote_models(raw_request).find(request.model)
    generate_request, param_names = await run_by_size(request.to_proto)
    # FastAPI keeps the body until the response ends, and the items may hold megabytes of base64.
    request.input.clear()
    generation = Generation(model, [generate_request], param_names)
    formatter = ResponseFormatter(request, generation)
    if request.stream:
        return generation.with_headers(sse_response(formatter.events(await generation.stream())))
    [choice] = await generation.collect()
    body = formatter.whole(Blocks.of(choice), is_cut_short=choice.finish_reason in _CUT_SHORT_REASONS)
    return generation.with_headers(json_response(body))
