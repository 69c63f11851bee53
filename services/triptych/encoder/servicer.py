"""The gRPC EncoderService, which receives items from tokenizers and sends back their embeddings."""

import asyncio
import functools
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from opentelemetry import trace

from triptych.core.errors import DeadlineExceeded, invalid
from triptych.core.limits import MAX_TOWER_INPUT_BYTES
from triptych.core.prompt import WARM_UP_KEY_PREFIX
from triptych.core.raw_tensor import RawTensor
from triptych.core.sizes import MIB
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.metrics import ItemTimeline
from triptych.encoder.streams import StreamPool
from triptych.encoder.texts import TextEncoder
from triptych.internal.v1 import encoder_pb2_grpc
from triptych.internal.v1.encoder_pb2 import (
    EncodeRequest,
    EncodeResponse,
    EncodeStreamRequest,
    EncodeStreamResponse,
    EncodeTextsRequest,
    EncodeTextsResponse,
)
from triptych.models.towers.interface import StreamingTower, Tower
from triptych.models.towers.warm_up import WarmUpTower
from triptych.rpc.tensors import CHUNK_BYTES, TensorAssembler, to_chunk, to_chunks

Result = TypeVar("Result")

INPUT_TIMEOUT_SECONDS = 120
"""The time allowed for an item's inputs to arrive. Only a few items can be asked for theirs at once."""
_ASSUMED_INPUT_BYTES = 32 * MIB
"""The memory reserved for an item of an older tokenizer, which does not say how large its inputs are."""
_STREAM_FINISH_TIME = 0.0
"""Streams go ahead of all other items, in order of arrival, since their steps are short and may be live."""


class EncoderServicer(encoder_pb2_grpc.EncoderServiceServicer):
    """Serves `Encode` and `EncodeTexts` through the cache, and `EncodeStream` straight from the batcher."""

    def __init__(
        self,
        towers: Mapping[str, Tower | StreamingTower],
        cache: EncoderCache,
        batcher: Batcher,
        stream_pool: StreamPool | None,
        text_encoder: TextEncoder | None = None,
    ) -> None:
        """`towers` is by modality, in the model's order. `stream_pool` is that of the streaming tower."""
        self._towers = towers
        self._cache = cache
        self._batcher = batcher
        self._stream_pool = stream_pool
        self._text_encoder = text_encoder
        self._timelines: WeakValueDictionary[str, ItemTimeline] = WeakValueDictionary()

    async def Encode(
        self, request_iterator: AsyncIterator[EncodeRequest], context: Any
    ) -> AsyncIterator[EncodeResponse]:
        """Reads an item's key, asks for its inputs only on a cache miss, and sends its embeddings."""
        requests = aiter(request_iterator)
        first_request = await anext(requests, EncodeRequest())
        tower = self._get_tower(first_request.modality)
        if not first_request.key:
            raise invalid("key", "the first message must have it")
        if first_request.key.startswith(WARM_UP_KEY_PREFIX):
            tower = WarmUpTower(tower)

        async def fetch_inputs() -> dict[str, RawTensor]:
            await context.write(EncodeResponse(input_wanted=True))
            try:
                async with asyncio.timeout(INPUT_TIMEOUT_SECONDS):
                    return await _receive_inputs(requests, list(tower.input_specs))
            except TimeoutError:
                message = f"the encoder's input did not come within {INPUT_TIMEOUT_SECONDS} s"
                raise DeadlineExceeded(message) from None

        timeline = ItemTimeline()
        if self._cache.is_in_flight(first_request.key):
            timeline = self._timelines.get(first_request.key, timeline)
        self._timelines[first_request.key] = timeline
        encode = functools.partial(self._batcher.encode, tower, on_start=timeline.on_start)
        num_input_bytes = max(first_request.num_input_bytes, 0) or _ASSUMED_INPUT_BYTES
        lookup = self._cache.get_or_compute(first_request.key, num_input_bytes, fetch_inputs, encode)
        with timeline.recording(), _running(lookup) as result:
            if first_request.reports_start and await timeline.wait_for_start(result):
                yield EncodeResponse(has_started=True)
            embeddings, cache_hit = await result
        trace.get_current_span().set_attribute("triptych.encoder.cache_hit", cache_hit)
        for chunk in to_chunks(embeddings):
            yield EncodeResponse(embeddings=chunk, cache_hit=cache_hit)

    async def EncodeStream(
        self, request_iterator: AsyncIterator[EncodeStreamRequest], context: Any
    ) -> AsyncIterator[EncodeStreamResponse]:
        """Answers each message, which holds the next steps of one audio stream, with their embeddings."""
        if self._stream_pool is None:
            raise invalid("input", "this model has no streaming tower")
        tower = self._stream_pool.tower
        [input_name] = tower.input_specs
        async with self._stream_pool.open_stream() as stream:
            async for request in request_iterator:
                features = TensorAssembler(CHUNK_BYTES).add(request.input)
                if features is None:
                    raise invalid("input", "each message must hold a whole tensor")
                embeddings = await self._batcher.encode(
                    tower, {input_name: features}, _STREAM_FINISH_TIME, stream
                )
                yield EncodeStreamResponse(embeddings=to_chunk(embeddings))

    async def EncodeTexts(
        self, request: EncodeTextsRequest, context: Any
    ) -> AsyncIterator[EncodeTextsResponse]:
        """Sends the text tower's result for each text."""
        if self._text_encoder is None:
            raise invalid("texts", "this model has no text tower")
        if any(not 0 <= text.second_segment_length <= len(text.token_ids) for text in request.texts):
            raise invalid("texts", "a second segment must lie within its text")
        timeline = ItemTimeline()
        with timeline.recording(), _running(self._text_encoder.encode(request, timeline.on_start)) as result:
            if await timeline.wait_for_start(result):
                yield EncodeTextsResponse()
            response = await result
        trace.get_current_span().set_attributes(
            {
                "triptych.encoder.texts": len(request.texts),
                "triptych.encoder.cache_hit": all(response.cache_hits),
            }
        )
        yield response

    def _get_tower(self, modality: str) -> Tower:
        """Returns the tower of a modality. An older tokenizer names none, and gets the first one's."""
        modality = modality or next(iter(self._towers), "")
        if modality not in self._towers:
            raise invalid("modality", f"this model takes {list(self._towers)}, not {modality[:40]!r}")
        tower = self._towers[modality]
        if isinstance(tower, StreamingTower):
            raise invalid("input", f"the {modality} tower takes only streams")
        return tower


@contextmanager
def _running(coroutine: Coroutine[None, None, Result]) -> Iterator[asyncio.Task[Result]]:
    """Runs a coroutine as a task, which is cancelled when the block ends."""
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()


async def _receive_inputs(
    requests: AsyncIterator[EncodeRequest], input_names: Sequence[str]
) -> dict[str, RawTensor]:
    """Assembles an item's tensors, which arrive one after another, in chunks, and share one size limit."""
    inputs: dict[str, RawTensor] = {}
    num_free_bytes = MAX_TOWER_INPUT_BYTES
    has_next_input = True
    while has_next_input:
        request = await _next_request(requests)
        has_next_input = request.has_next_input
        # An older tokenizer sends one tensor, without a name.
        name = request.input_name or input_names[0]
        if name not in input_names:
            raise invalid("input_name", f"the tower takes {list(input_names)}, not {name[:40]!r}")
        if name in inputs:
            raise invalid("input_name", f"{name} was sent twice")

        assembler = TensorAssembler(num_free_bytes)
        tensor = assembler.add(request.input)
        while tensor is None:
            request = await _next_request(requests)
            tensor = assembler.add(request.input)
        inputs[name] = tensor
        num_free_bytes -= len(tensor.data)
    return inputs


async def _next_request(requests: AsyncIterator[EncodeRequest]) -> EncodeRequest:
    """Returns the next message of an item's inputs, which must exist."""
    request = await anext(requests, None)
    if request is None:
        raise invalid("input", "the stream ended before the input was complete")
    return request
