"""POST /v1/messages: an answer as Anthropic's content blocks, whole or as a stream of events."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress

import pydantic_core
from fastapi import APIRouter, Request, Response

from triptych.core.errors import RequestError, renaming_params
from triptych.core.request_ids import request_id
from triptych.gateway.dialects.blocks import Block, BlockEvent, Blocks, EventType
from triptych.gateway.dialects.messages_request import MessagesRequest
from triptych.gateway.errors import MESSAGES_PATH, error_body
from triptych.gateway.exchange import timings_field
from triptych.gateway.generation import Generation
from triptych.gateway.json_body import BoundedJsonRoute, run_by_size
from triptych.gateway.json_response import json_response
from triptych.gateway.protocol import JsonObject
from triptych.gateway.remote_models import get_remote_models
from triptych.gateway.sse import named_sse_event, sse_response
from triptych.gateway.tokenization import tokenize
from triptych.v1 import inference_pb2
from triptych.v1.inference_pb2 import GenerateResponse
from triptych.v1.tokenizer_pb2 import TokenizeRequest

router = APIRouter(route_class=BoundedJsonRoute)

_STOP_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "end_turn",
    inference_pb2.FINISH_REASON_LENGTH: "max_tokens",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_use",
    # Anthropic's clients know no reason for a loop, and this one tells them that the answer was cut off.
    inference_pb2.FINISH_REASON_REPETITION: "max_tokens",
}
_DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}
"""The type of each kind of block's delta, and the field that holds its text."""
_SIGNATURE = "unsigned"
"""Clients drop a thinking block that has no signature from their history."""


def _message(generation: Generation) -> JsonObject:
    """Returns a message that has no content yet."""
    return {
        "id": f"msg_{request_id.get()}",
        "type": "message",
        "role": "assistant",
        "model": generation.model_name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(generation),
    }


def _usage(generation: Generation) -> JsonObject:
    usage = generation.usage()
    return {
        # Anthropic's count leaves out the cached tokens, which OpenAI's includes.
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _ending(last: GenerateResponse) -> JsonObject:
    if last.stop_string and last.finish_reason == inference_pb2.FINISH_REASON_STOP:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    return {"stop_reason": _STOP_REASONS[last.finish_reason], "stop_sequence": None}


def _content_block(block: Block, text: str) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _parse_input(text)}


def _parse_input(arguments: str) -> JsonObject:
    """Returns a call's arguments or, if it was cut short, those that are complete."""
    with suppress(ValueError):
        value = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
        # A number such as 1e999 is read as infinity, which JSON cannot carry.
        json.dumps(value, allow_nan=False)
        if isinstance(value, dict):
            return value
    return {}


def _block_events(change: BlockEvent) -> str:
    block = change.block

    def event(name: str, **fields: JsonObject) -> str:
        return named_sse_event({"type": f"content_block_{name}", "index": block.index, **fields})

    if change.type is EventType.START:
        return event("start", content_block=_content_block(block, ""))
    if change.type is EventType.DELTA:
        delta_type, field = _DELTA_FIELDS[block.kind]
        return event("delta", delta={"type": delta_type, field: change.text})
    if block.kind == "reasoning":
        return event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE}) + event("stop")
    return event("stop")


async def _events(generation: Generation, deltas: AsyncIterator[GenerateResponse]) -> AsyncGenerator[str]:
    """Yields the stream's server-sent events. A delta's events go in one write."""
    yield named_sse_event({"type": "message_start", "message": _message(generation)})
    blocks = Blocks()
    try:
        async for delta in deltas:
            text = "".join(map(_block_events, blocks.push(delta)))
            if delta.finish_reason:
                text += named_sse_event(
                    {"type": "message_delta", "delta": _ending(delta), "usage": _usage(generation)}
                    | timings_field()
                )
                text += named_sse_event({"type": "message_stop"})
            if text:
                yield text
    except RequestError as error:
        yield named_sse_event(error_body(error, MESSAGES_PATH))


@router.post(MESSAGES_PATH)
async def create_message(request: MessagesRequest, raw_request: Request) -> Response:
    """Generates the next message of a conversation, in the format of Anthropic's API."""
    model = get_remote_models(raw_request).find(request.model)
    generate_request, param_names = await run_by_size(request.to_proto)
    # FastAPI keeps the body until the response ends, and the messages may hold megabytes of base64.
    request.messages.clear()
    generation = Generation(model, [generate_request], param_names)
    if request.stream:
        return generation.with_headers(sse_response(_events(generation, await generation.stream())))
    [choice] = await generation.collect()
    content = [_content_block(block, block.text) for block in Blocks.of(choice)]
    return generation.with_headers(
        json_response(_message(generation) | _ending(choice) | {"content": content})
    )


@router.post(f"{MESSAGES_PATH}/count_tokens")
async def count_message_tokens(request: MessagesRequest, raw_request: Request) -> dict[str, int]:
    """Returns the number of tokens in the prompt that the same request to /v1/messages would have."""
    model = get_remote_models(raw_request).find(request.model)

    def translate() -> tuple[TokenizeRequest, dict[str, str]]:
        generate, param_names = request.to_proto()
        request.messages.clear()
        return TokenizeRequest(
            model=generate.model, messages=generate.messages, chat=generate.chat
        ), param_names

    proto, param_names = await run_by_size(translate)
    with renaming_params(param_names):
        response = await tokenize(model, proto)
    return {"input_tokens": len(response.token_ids)}
