"""A job's way through a decoder and an encoder. Closing either generator ends the work there."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych.core.errors import renaming_params
from triptych.core.raw_tensor import RawTensor
from triptych.core.streams import merge
from triptych.internal.v1.decoder_pb2 import GenerateRequest, GenerateResponse, SpanChunk
from triptych.internal.v1.decoder_pb2_grpc import DecoderServiceStub
from triptych.internal.v1.encoder_pb2 import EncodeRequest, EncodeResponse, EncodeStreamRequest
from triptych.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from triptych.rpc.channels import call_options, send
from triptych.rpc.prompts import to_start
from triptych.rpc.replicas import Replica
from triptych.rpc.tensors import to_chunk, to_chunks
from triptych.tokenizer.job import LiveMedia, Media, ProcessedRequest
from triptych.tokenizer.stages.peers import Peers
from triptych.tokenizer.stages.routing import PrefixAffinity, by_key, least_loaded
from triptych.tokenizer.threads import run_in_media_pool


class Pipeline:
    def __init__(self, encoders: Peers, decoders: Peers) -> None:
        self.encoders, self.decoders, self._affinity = encoders, decoders, PrefixAffinity()

    def generate(self, job: ProcessedRequest) -> AsyncGenerator[GenerateResponse]:
        """Yields a decoder's tokens. If it is lost, another is given the tokens so far, and goes on."""
        output: list[int] = []

        async def attempt(decoders: list[Replica]) -> AsyncGenerator[GenerateResponse]:
            prompt, decoder = (
                replace(job.prompt, resumed_token_ids=tuple(output)),
                self._affinity.choose(decoders, job.prompt),
            )
            call = DecoderServiceStub(decoder.channel).Generate(**call_options())
            with renaming_params(job.field_names), decoder.track_call(call):
                await send(call, GenerateRequest(start=to_start(prompt, job.sampling)))
                length = len(prompt.token_ids) + len(output)
                updates = self._follow(call, job.live, length) if job.live else self._serve(call, job)
                async with aclosing(updates):
                    async for update in updates:
                        output.extend(update.token_ids)
                        yield update
                        if update.finish_reason:
                            return

        return self.decoders.persist(attempt)

    def encode(self, media: Media) -> AsyncGenerator[EncodeResponse]:
        """Yields the embeddings' chunks. The media is preprocessed only if the encoder asks."""
        given = 0

        async def attempt(encoders: list[Replica]) -> AsyncGenerator[EncodeResponse]:
            nonlocal given
            encoder, come = by_key(encoders, media.key.encode()), 0
            with encoder.track_call(EncoderServiceStub(encoder.channel).Encode(**call_options())) as call:
                await send(call, EncodeRequest(key=media.key))
                async for response in call:
                    if response.input_wanted:
                        for chunk in to_chunks(_raw(await run_in_media_pool("preprocess", media.preprocess))):
                            await send(call, EncodeRequest(input=chunk))
                    elif (come := come + 1) > given:
                        given = come
                        yield response

        return self.encoders.persist(attempt)

    async def _serve(self, call: Any, job: ProcessedRequest) -> AsyncGenerator[GenerateResponse]:
        """Fetches embeddings whenever the decoder asks."""
        async for response in call:
            if response.token_ids:
                yield response
            if response.wanted_spans:
                # The decoder has nothing more for this request until they have come.
                await self._supply(call, {index: job.media[index] for index in response.wanted_spans})

    async def _supply(self, call: Any, wanted: dict[int, Media]) -> None:
        one_write = asyncio.Lock()

        async def relay(index: int, media: Media) -> None:
            async with aclosing(self.encode(media)) as responses:
                async for response in responses:
                    async with one_write:
                        await send(
                            call, GenerateRequest(span=SpanChunk(index=index, chunk=response.embeddings))
                        )

        try:
            async with asyncio.TaskGroup() as relays:
                for index, media in wanted.items():
                    relays.create_task(relay(index, media))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _follow(self, call: Any, live: LiveMedia, length: int) -> AsyncGenerator[GenerateResponse]:
        """Relays embeddings as the audio comes, until the last has given its token.

        A stream's state is lost with its encoder, so the decoder's call then starts again too.
        """
        responses = aiter(call)

        async def relay() -> AsyncGenerator[GenerateResponse]:
            encoder = least_loaded(await self.encoders.usable())
            with encoder.track_call(
                EncoderServiceStub(encoder.channel).EncodeStream(**call_options())
            ) as stream:
                answers = aiter(stream)
                async for tiles in live.pieces():
                    await send(stream, EncodeStreamRequest(input=to_chunk(_raw(tiles))))
                    await send(call, GenerateRequest(span=SpanChunk(chunk=(await anext(answers)).embeddings)))
            yield GenerateResponse()

        # The decoder asks once it has room for the whole span.
        await anext(responses)
        async with aclosing(merge([relay(), (each async for each in responses)])) as updates:
            async for update in updates:
                if update.token_ids:
                    length += len(update.token_ids)
                    yield update
                if live.is_complete and length > len(live.tiles):
                    return


def _raw(tiles: NDArray[np.float32]) -> RawTensor:
    return RawTensor(tiles.shape, tiles.dtype.name, tiles.reshape(-1).view("u1").data)
