"""EncoderService: a key in, embeddings out, and the input asked for only on a miss. Or a stream."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from opentelemetry import trace

from triptych.core.errors import DeadlineExceeded, invalid
from triptych.core.limits import MAX_TOWER_INPUT_BYTES
from triptych.core.raw_tensor import RawTensor
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.streams import StreamSlots
from triptych.internal.v1 import encoder_pb2_grpc
from triptych.internal.v1.encoder_pb2 import (
    EncodeRequest,
    EncodeResponse,
    EncodeStreamRequest,
    EncodeStreamResponse,
)
from triptych.rpc.tensors import CHUNK_BYTES, TensorAssembler, to_chunk, to_chunks

INPUT_SECONDS = 120
"""A caller that never sends its input must not keep one of the few slots for ever."""


class EncoderServicer(encoder_pb2_grpc.EncoderServiceServicer):
    def __init__(self, cache: EncoderCache, batcher: Batcher, slots: StreamSlots | None) -> None:
        self._cache, self._batcher, self._slots = cache, batcher, slots

    async def EncodeStream(
        self, request_iterator: AsyncIterator[EncodeStreamRequest], context: Any
    ) -> AsyncIterator[EncodeStreamResponse]:
        if not self._slots:
            raise invalid("input", "this tower hears no streams")
        async with self._slots.open() as stream:
            async for request in request_iterator:
                if not (tiles := TensorAssembler(CHUNK_BYTES).add(request.input)):
                    raise invalid("input", "each message must hold whole tiles")
                yield EncodeStreamResponse(embeddings=to_chunk(await self._batcher.encode(tiles, stream)))

    async def Encode(
        self, request_iterator: AsyncIterator[EncodeRequest], context: Any
    ) -> AsyncIterator[EncodeResponse]:
        if self._slots:
            raise invalid("input", "this tower hears only streams")
        requests = aiter(request_iterator)
        key = (await anext(requests, EncodeRequest())).key
        if not key:
            raise invalid("key", "the first message must have it")

        async def fetch_input() -> RawTensor:
            await context.write(EncodeResponse(input_wanted=True))
            try:
                return await asyncio.wait_for(_receive(requests), INPUT_SECONDS)
            except TimeoutError:
                raise DeadlineExceeded(f"the encoder's input did not come within {INPUT_SECONDS} s") from None

        embeddings, hit = await self._cache.get_or_compute(key, fetch_input)
        trace.get_current_span().set_attribute("triptych.encoder.cache_hit", hit)
        for chunk in to_chunks(embeddings):
            yield EncodeResponse(embeddings=chunk, cache_hit=hit)


async def _receive(requests: AsyncIterator[EncodeRequest]) -> RawTensor:
    assembler = TensorAssembler(MAX_TOWER_INPUT_BYTES)
    async for request in requests:
        if tensor := assembler.add(request.input):
            return tensor
    raise invalid("input", "the stream ended before the input was complete")
