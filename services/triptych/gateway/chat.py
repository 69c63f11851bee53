"""/v1/chat/completions: GenerateResponses as one completion, or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response, StreamingResponse

from triptych.core.errors import RequestError
from triptych.gateway.backends import Backend
from triptych.gateway.chat_request import ChatRequest
from triptych.gateway.errors import envelope
from triptych.rpc.channels import call_options, owning
from triptych.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, GenerateResponse, Usage

_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length"}


async def complete(backend: Backend, request: ChatRequest) -> Response:
    call = backend.inference.Generate(await asyncio.to_thread(request.to_proto), **call_options())
    # A response that is cancelled before it has begun never enters its generator.
    handler = asyncio.current_task()
    assert handler
    handler.add_done_callback(lambda _: call.cancel())

    async def receive() -> AsyncIterator[GenerateResponse]:
        with owning(call, "tokenizer"):
            async for piece in call:
                yield piece

    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
    pieces = receive()
    if not request.stream:
        return JSONResponse(_completion(head, [piece async for piece in pieces]))
    # Waiting for the first token lets a refusal have its own status.
    first = await anext(pieces)
    with_usage = bool(request.stream_options and request.stream_options.include_usage)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(head, first, pieces, with_usage), 200, headers, "text/event-stream")


def _completion(head: dict[str, Any], pieces: list[GenerateResponse]) -> dict[str, Any]:
    message = {"role": "assistant", "content": "".join(piece.text for piece in pieces), "refusal": None}
    choice = {
        "index": 0,
        "message": message,
        "logprobs": None,
        "finish_reason": _FINISH_REASONS[pieces[-1].finish_reason],
    }
    return head | {"object": "chat.completion", "choices": [choice], "usage": _usage(pieces[-1].usage)}


async def _events(
    head: dict[str, Any], piece: GenerateResponse, rest: AsyncIterator[GenerateResponse], with_usage: bool
) -> AsyncIterator[str]:
    head = head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

    def chunk(delta: dict[str, str], finish_reason: str | None = None) -> str:
        return _event(
            head
            | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}]}
        )

    yield chunk({"role": "assistant", "content": ""})
    try:
        while not piece.finish_reason:
            if piece.text:
                yield chunk({"content": piece.text})
            piece = await anext(rest)
    except RequestError as error:
        yield _event(envelope(error))
        return
    text = chunk({"content": piece.text}) if piece.text else ""
    usage = _event(head | {"choices": [], "usage": _usage(piece.usage)}) if with_usage else ""
    yield text + chunk({}, _FINISH_REASONS[piece.finish_reason]) + usage + "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    # ASCII only: some clients split lines at U+2028 and the like.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
