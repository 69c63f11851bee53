"""Runs a chat or completion request, and gives its answer whole or as server-sent events."""

import asyncio
import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Protocol

from fastapi.responses import JSONResponse, Response

from triptych.core.admission import charge_bytes
from triptych.core.errors import RequestError, invalid, renaming_params
from triptych.core.request_ids import request_id
from triptych.core.streams import merge
from triptych.gateway.backends import Backend
from triptych.gateway.errors import envelope
from triptych.gateway.events import END, event, event_stream
from triptych.gateway.requests.chat import ChatRequest
from triptych.gateway.requests.completion import CompletionRequest
from triptych.gateway.requests.generation import StreamOptions
from triptych.rpc.channels import CallOptions
from triptych.v1 import inference_pb2 as inference
from triptych.v1.inference_pb2 import GenerateResponse, Usage
from triptych.v1.inference_pb2_grpc import InferenceServiceStub

Json = dict[str, Any]
_FINISH_REASONS = {
    inference.FINISH_REASON_STOP: "stop",
    inference.FINISH_REASON_LENGTH: "length",
    inference.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Dialect(Protocol):
    """How one route spells a choice, apart from its index and its finish reason."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, choice: GenerateResponse) -> Json: ...

    def opening(self, index: int) -> Json | None: ...

    def chunk(self, piece: GenerateResponse) -> Json: ...


class _Run:
    """One call for each prompt. Their choices are numbered in one row."""

    def __init__(self, backend: Backend, request: ChatRequest | CompletionRequest, protos: list[Any]) -> None:
        self._each, self._names = request.n or 1, request.field_names()
        self.choices = len(protos) * self._each
        self._calls = [backend.stream(functools.partial(_dial, each)) for each in protos]
        self._usages: dict[int, Usage] = {}

    @property
    def has_begun(self) -> bool:
        """Every prompt has had its chance to be refused."""
        return len(self._usages) == len(self._calls)

    def pieces(self) -> AsyncGenerator[GenerateResponse]:
        return merge([self._receive(number) for number in range(len(self._calls))])

    def usage(self) -> Json:
        prompt, completion, cached = (
            sum(getattr(each, name) for each in self._usages.values())
            for name in ("prompt_tokens", "completion_tokens", "cached_tokens")
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    async def _receive(self, number: int) -> AsyncGenerator[GenerateResponse]:
        with renaming_params(self._names):
            async with aclosing(self._calls[number]) as pieces:
                async for piece in pieces:
                    self._usages[number] = piece.usage
                    piece.index += number * self._each
                    yield piece


def _dial(request: inference.GenerateRequest, channel: Any, options: CallOptions) -> Any:
    return InferenceServiceStub(channel).Generate(request, **options)


async def generate(backend: Backend, request: ChatRequest | CompletionRequest, dialect: Dialect) -> Response:
    protos = await asyncio.to_thread(request.to_protos)
    if len(protos) > 1 and len(protos) * (request.n or 1) > backend.max_calls:
        raise invalid(
            "prompt", f"each choice is a request, and --max-concurrent-requests allows {backend.max_calls}"
        )
    charge_bytes(sum(each.ByteSize() for each in protos[1:]))
    run = _Run(backend, request, protos)
    del protos
    head = {
        "id": f"{dialect.id_prefix}-{request_id.get()}",
        "object": dialect.chunk_object if request.stream else dialect.whole_object,
        "created": int(time.time()),
        "model": request.model or backend.names[0],
    }
    pieces = run.pieces()
    if not request.stream:
        return await _whole(head, run, pieces, dialect)
    # Waiting for the first tokens lets a refusal have its own status.
    early = [await anext(pieces)]
    while not run.has_begun:
        early.append(await anext(pieces))
    return event_stream(
        _events(head, run, _resume(early, pieces), dialect, request.stream_options or StreamOptions())
    )


async def _whole(
    head: Json, run: _Run, pieces: AsyncGenerator[GenerateResponse], dialect: Dialect
) -> Response:
    gathered: dict[int, tuple[GenerateResponse, list[str]]] = {}
    async with aclosing(pieces):
        async for piece in pieces:
            choice, texts = gathered.setdefault(piece.index, (GenerateResponse(), []))
            texts.append(piece.text)
            choice.MergeFrom(piece)

    def render() -> Response:
        choices = []
        for _, (choice, texts) in sorted(gathered.items()):
            choice.text = "".join(texts)
            choices.append(_choice(choice.index, dialect.whole(choice), choice.finish_reason))
        return JSONResponse(head | {"choices": choices, "usage": run.usage()})

    return (
        await asyncio.to_thread(render) if any(each.logprobs for each, _ in gathered.values()) else render()
    )


async def _resume(
    early: list[GenerateResponse], rest: AsyncIterator[GenerateResponse]
) -> AsyncGenerator[GenerateResponse]:
    for piece in early:
        yield piece
    async for piece in rest:
        yield piece


async def _events(
    head: Json, run: _Run, pieces: AsyncIterator[GenerateResponse], dialect: Dialect, options: StreamOptions
) -> AsyncGenerator[str]:
    def chunk(index: int, body: Json, finish_reason: int = 0) -> str:
        usage = (
            {"usage": run.usage() if options.continuous_usage_stats else None}
            if options.include_usage
            else {}
        )
        return event(head | {"choices": [_choice(index, body, finish_reason)]} | usage)

    text = "".join(chunk(index, body) for index in range(run.choices) if (body := dialect.opening(index)))
    try:
        async for piece in pieces:
            if piece.text or piece.tool_calls or piece.logprobs:
                text += chunk(piece.index, dialect.chunk(piece))
            if piece.finish_reason:
                text += chunk(
                    piece.index, dialect.chunk(GenerateResponse(index=piece.index)), piece.finish_reason
                )
            if text:
                yield text
                text = ""
    except RequestError as error:
        yield event(envelope(error))
        return
    yield (event(head | {"choices": [], "usage": run.usage()}) if options.include_usage else "") + END


def _choice(index: int, body: Json, finish_reason: Any) -> Json:
    return {"index": index, **body, "finish_reason": _FINISH_REASONS.get(finish_reason)}
