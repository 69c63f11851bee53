"""Runs a request on a decoder, and relays to it the embeddings that it asks for from the encoders."""

import asyncio
import hashlib
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych.core.errors import Unavailable, renaming_params
from triptych.core.prompt import TokenizedText
from triptych.core.raw_tensor import RawTensor
from triptych.core.streams import merge, task_group
from triptych.internal.v1 import encoder_pb2
from triptych.internal.v1.decoder_pb2 import (
    REQUEST_STATE_QUEUED,
    REQUEST_STATE_RUNNING,
    REQUEST_STATE_UNSPECIFIED,
    REQUEST_STATE_WAITING_FOR_ENCODER,
    GenerateRequest,
    GenerateResponse,
    SpanChunk,
)
from triptych.internal.v1.decoder_pb2_grpc import DecoderServiceStub
from triptych.internal.v1.encoder_pb2 import EncodeRequest, EncodeResponse, EncodeStreamRequest
from triptych.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from triptych.models.processing import MediaInputs, MediaItem
from triptych.rpc.channels import call_options, send
from triptych.rpc.prompts import min_api_version, to_start
from triptych.rpc.replicas import Replica
from triptych.rpc.tensors import to_chunk, to_chunks
from triptych.telemetry.request_log import current_record
from triptych.telemetry.timeline import Part, Phase
from triptych.tokenizer.request import ProcessedRequest, StreamingFeatures
from triptych.tokenizer.stages.replica_pool import ReplicaPool
from triptych.tokenizer.stages.routing import PrefixAwareRouter, choose_by_key, choose_least_loaded
from triptych.tokenizer.thread_pools import run_in_media_pool

_MAX_CONCURRENT_ITEMS = 16
"""The most items of one prompt that are at the encoders at once. Each is a call against their limit."""
_PHASES = {
    REQUEST_STATE_WAITING_FOR_ENCODER: Phase.ENCODER_QUEUE,
    REQUEST_STATE_QUEUED: Phase.QUEUE,
    REQUEST_STATE_RUNNING: Phase.PREFILL,
}


class Pipeline:
    """The client of the encoders and decoders. Closing a stream that it returns aborts the work there."""

    def __init__(self, encoders: ReplicaPool, decoders: ReplicaPool) -> None:
        self.encoders = encoders
        self.decoders = decoders
        self._decoder_router = PrefixAwareRouter()

    def generate(self, request: ProcessedRequest) -> AsyncGenerator[GenerateResponse]:
        """Streams a request's tokens. If the decoder is lost, another resumes from the tokens so far."""
        output_token_ids: list[int] = []
        num_prompt_logprobs = 0
        record = current_record()
        for item in request.media:
            record.add_item(item.key)

        async def attempt(decoders: list[Replica]) -> AsyncGenerator[GenerateResponse]:
            nonlocal num_prompt_logprobs
            prompt = replace(
                request.prompt,
                resumed_token_ids=tuple(output_token_ids),
                num_resumed_prompt_logprobs=num_prompt_logprobs,
            )
            decoder = self._decoder_router.choose(decoders, request.prompt)
            call = DecoderServiceStub(decoder.channel).Generate(**call_options())
            start = to_start(prompt, request.sampling)
            start.reports_state = True
            first_phase = Phase.ENCODER_QUEUE if prompt.spans else Phase.QUEUE
            with (
                renaming_params(request.param_names),
                decoder.track_call(call),
                record.timeline.part(first_phase) as part,
            ):
                await send(call, GenerateRequest(start=start))
                await decoder.wait_until_accepted(call)
                responses = _tracking_phase(call, part)
                if request.streaming_features:
                    num_tokens = len(prompt.token_ids) + len(output_token_ids)
                    outputs = self._read_streaming_outputs(
                        call, responses, request.streaming_features, num_tokens
                    )
                else:
                    outputs = self._read_outputs(call, responses, request)
                async with aclosing(outputs):
                    async for output in outputs:
                        output_token_ids.extend(output.token_ids)
                        num_prompt_logprobs += len(output.prompt_logprobs)
                        yield output
                        if output.finish_reason:
                            return

        return self.decoders.with_failover(attempt, get_key=lambda: _request_key(request))

    def encode(self, item: MediaItem) -> AsyncGenerator[EncodeResponse]:
        """Streams the chunks of an item's embeddings. The item is preprocessed only on a cache miss."""
        record = current_record()
        record.add_item(item.key)

        async def attempt(encoders: list[Replica]) -> AsyncGenerator[EncodeResponse]:
            encoder = choose_by_key(encoders, item.key.encode())
            call = EncoderServiceStub(encoder.channel).Encode(**call_options())
            request = EncodeRequest(
                key=item.key, modality=item.modality, num_input_bytes=item.num_input_bytes, reports_start=True
            )
            chunks: deque[EncodeResponse] = deque()
            with encoder.track_call(call), record.timeline.part(Phase.ENCODER_QUEUE) as part:
                await send(call, request)
                await encoder.wait_until_accepted(call)
                async for response in call:
                    if response.input_wanted:
                        part.move_to(Phase.PREPROCESS)
                        await _send_inputs(call, item)
                        part.move_to(Phase.ENCODER_QUEUE)
                    elif response.has_started:
                        part.move_to(Phase.ENCODE)
                    else:
                        chunks.append(response)
            record.num_encoder_misses += not chunks[0].cache_hit
            # Nothing is passed on before all has come. After a failover, another encoder's dtype may differ.
            while chunks:
                yield chunks.popleft()

        return self.encoders.with_failover(attempt, get_key=lambda: item.key)

    async def encode_texts(self, texts: Sequence[TokenizedText], cache_salt: str) -> list[tuple[bytes, bool]]:
        """Returns each text's float32 result and whether it was cached. A text always goes to one encoder."""
        messages = [encoder_pb2.TokenizedText(**vars(text)) for text in texts]
        results: dict[int, tuple[bytes, bool]] = {}
        record = current_record()
        record.num_encoder_items += len(texts)

        async def call_encoder(encoder: Replica, indices: list[int]) -> AsyncGenerator[None]:
            request = encoder_pb2.EncodeTextsRequest(
                texts=[messages[i] for i in indices], cache_salt=cache_salt
            )
            call = EncoderServiceStub(encoder.channel).EncodeTexts(request, **call_options())
            with encoder.track_call(call), record.timeline.part(Phase.ENCODER_QUEUE) as part:
                await encoder.wait_until_accepted(call)
                async for response in call:
                    if not response.values:
                        part.move_to(Phase.ENCODE)
            record.num_encoder_misses += len(response.cache_hits) - sum(response.cache_hits)
            results.update(zip(indices, zip(response.values, response.cache_hits, strict=True), strict=True))
            yield

        def attempt(encoders: list[Replica]) -> AsyncGenerator[None]:
            indices: defaultdict[Replica, list[int]] = defaultdict(list)
            for index, message in enumerate(messages):
                if index not in results:
                    indices[choose_by_key(encoders, message.SerializeToString())].append(index)
            return merge([call_encoder(*each) for each in indices.items()])

        def get_key() -> str:
            return hashlib.sha256(b"".join(message.SerializeToString() for message in messages)).hexdigest()

        async with aclosing(self.encoders.with_failover(attempt, get_key)) as calls:
            async for _ in calls:
                pass
        return [results[index] for index in range(len(texts))]

    async def _read_outputs(
        self, decoder_call: Any, responses: AsyncIterator[GenerateResponse], request: ProcessedRequest
    ) -> AsyncGenerator[GenerateResponse]:
        """Yields the decoder's tokens, and sends it the embeddings of any spans that it asks for."""
        api_version = min_api_version(request.prompt, request.sampling)
        async for response in responses:
            if response.api_version < api_version:
                raise Unavailable("a decoder is too old for this request's parameters; finish the upgrade")
            if response.token_ids or response.prompt_logprobs or response.finish_reason:
                yield response
            if response.spans_to_fetch:
                # The decoder sends nothing more for this request until the embeddings have come.
                items = {index: request.media[index] for index in response.spans_to_fetch}
                await self._relay_embeddings(decoder_call, items)

    async def _relay_embeddings(self, decoder_call: Any, items: dict[int, MediaItem]) -> None:
        """Encodes items, given by span index, concurrently, and forwards their chunks unparsed."""
        # A gRPC call allows one write at a time.
        write_lock = asyncio.Lock()
        item_limit = asyncio.Semaphore(_MAX_CONCURRENT_ITEMS)

        async def relay(span_index: int, item: MediaItem) -> None:
            async with item_limit, aclosing(self.encode(item)) as responses:
                async for response in responses:
                    async with write_lock:
                        chunk = SpanChunk(index=span_index, chunk=response.embeddings)
                        await send(decoder_call, GenerateRequest(span=chunk))

        async with task_group() as tasks:
            for span_index, item in items.items():
                tasks.create_task(relay(span_index, item))

    async def _read_streaming_outputs(
        self,
        decoder_call: Any,
        decoder_responses: AsyncIterator[GenerateResponse],
        features: StreamingFeatures,
        num_tokens: int,
    ) -> AsyncGenerator[GenerateResponse]:
        """Relays embeddings as the audio comes, and yields tokens until the last step has given its token.

        `num_tokens` counts the prompt and any resumed output. A stream's state is lost with its encoder, so
        that loss restarts the decoder's call too.
        """

        async def relay() -> AsyncGenerator[GenerateResponse]:
            encoder = choose_least_loaded(await self.encoders.wait_for_replicas())
            encoder_call = EncoderServiceStub(encoder.channel).EncodeStream(**call_options())
            with encoder.track_call(encoder_call):
                encoder_responses = aiter(encoder_call)
                async for chunk in features.chunks():
                    await send(encoder_call, EncodeStreamRequest(input=to_chunk(_to_raw_tensor(chunk))))
                    response = await anext(encoder_responses)
                    await send(decoder_call, GenerateRequest(span=SpanChunk(chunk=response.embeddings)))
            # The last token may have come already, so wake the loop below to check for the end.
            yield GenerateResponse()

        # The decoder's first message asks for the span, once it has room for all of it.
        await anext(decoder_responses)
        decoder_outputs = (response async for response in decoder_responses)
        async with aclosing(merge([relay(), decoder_outputs])) as outputs:
            async for output in outputs:
                if output.token_ids:
                    num_tokens += len(output.token_ids)
                    yield output
                if features.is_complete and num_tokens > len(features.steps):
                    return


async def _tracking_phase(decoder_call: Any, part: Part) -> AsyncGenerator[GenerateResponse]:
    """Moves `part` as the decoder reports its state, and yields the responses that have anything else."""
    async for response in decoder_call:
        if response.state:
            part.move_to(_PHASES[response.state])
        if response.token_ids and response.state in (REQUEST_STATE_UNSPECIFIED, REQUEST_STATE_RUNNING):
            part.move_to(Phase.DECODE)
        if (
            response.token_ids
            or response.prompt_logprobs
            or response.finish_reason
            or response.spans_to_fetch
        ):
            yield response


def _request_key(request: ProcessedRequest) -> str:
    """Hashes all that a decoder is sent for a request, except the seed, which a client's retry may change."""
    start = to_start(request.prompt, replace(request.sampling, seed=0))
    return hashlib.sha256(start.SerializeToString(deterministic=True)).hexdigest()


async def _send_inputs(encoder_call: Any, item: MediaItem) -> None:
    """Preprocesses an item and sends its tensors to the encoder. The tensors are freed on return."""
    inputs = await run_in_media_pool(
        item.preprocess,
        span_name="preprocess",
        seconds=item.preprocess_seconds,
        num_bytes=item.preprocess_bytes,
    )
    for request in _input_requests(inputs):
        await send(encoder_call, request)


def _input_requests(inputs: MediaInputs) -> Iterator[EncodeRequest]:
    """Yields each tensor's chunks in turn. A tensor's first chunk names it and says if another follows."""
    for index, (name, array) in enumerate(inputs.items()):
        chunks = iter(to_chunks(_to_raw_tensor(array)))
        yield EncodeRequest(input=next(chunks), input_name=name, has_next_input=index + 1 < len(inputs))
        for chunk in chunks:
            yield EncodeRequest(input=chunk)


def _to_raw_tensor(array: NDArray[np.float32]) -> RawTensor:
    return RawTensor(shape=array.shape, dtype=array.dtype.name, data=array.reshape(-1).view("u1").data)
