"""A job's way through the decoder and the encoder. Closing either generator ends the work there."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych.core.errors import renaming
from triptych.core.raw_tensor import RawTensor
from triptych.core.streams import merge
from triptych.internal.v1 import decoder_pb2, encoder_pb2
from triptych.internal.v1.decoder_pb2_grpc import DecoderServiceStub
from triptych.internal.v1.encoder_pb2_grpc import EncoderServiceStub
from triptych.rpc.channels import call_options, owning, send
from triptych.rpc.prompts import to_start
from triptych.rpc.tensors import to_chunk, to_chunks
from triptych.tokenizer.job import Job, LiveMedia, Media
from triptych.tokenizer.peer import Peer
from triptych.tokenizer.threads import on_media_thread


class Pipeline:
    def __init__(self, encoder: Peer, decoder: Peer) -> None:
        self.encoder, self.decoder = encoder, decoder

    async def generate(self, job: Job) -> AsyncGenerator[decoder_pb2.GenerateResponse]:
        """Yields the decoder's tokens, and fetches embeddings for it whenever it asks."""
        call = DecoderServiceStub(self.decoder.channel).Generate(**call_options())
        with renaming(job.field_names), owning(call, "decoder"):
            await send(call, decoder_pb2.GenerateRequest(start=to_start(job.prompt, job.sampling)))
            if job.live:
                async with aclosing(self._follow(call, job.live, len(job.prompt.token_ids))) as responses:
                    async for response in responses:
                        yield response
                return
            async for response in call:
                if response.token_ids:
                    yield response
                if response.wanted_spans:
                    # The decoder has nothing more for this request until they have come.
                    await self._supply(call, {index: job.media[index] for index in response.wanted_spans})

    async def encode(self, media: Media) -> AsyncGenerator[encoder_pb2.EncodeResponse]:
        """Yields the embeddings' chunks. The media is preprocessed only if the encoder asks."""
        with owning(EncoderServiceStub(self.encoder.channel).Encode(**call_options()), "encoder") as call:
            await send(call, encoder_pb2.EncodeRequest(key=media.key))
            async for response in call:
                if response.input_wanted:
                    await _upload(call, media)
                else:
                    yield response

    async def _follow(
        self, call: Any, live: LiveMedia, prompt_length: int
    ) -> AsyncGenerator[decoder_pb2.GenerateResponse]:
        """Relays embeddings as the audio comes, until the last has given its token."""
        responses, tokens = aiter(call), 0

        async def relay() -> AsyncGenerator[decoder_pb2.GenerateResponse]:
            with owning(
                EncoderServiceStub(self.encoder.channel).EncodeStream(**call_options()), "encoder"
            ) as stream:
                answers = aiter(stream)
                async for tiles in live.pieces():
                    await send(stream, encoder_pb2.EncodeStreamRequest(input=to_chunk(_raw(tiles))))
                    piece = decoder_pb2.SpanChunk(chunk=(await anext(answers)).embeddings)
                    await send(call, decoder_pb2.GenerateRequest(span=piece))
            yield decoder_pb2.GenerateResponse()

        # The decoder asks once it has room for the whole span.
        await anext(responses)
        async with aclosing(merge([relay(), (each async for each in responses)])) as updates:
            async for update in updates:
                if update.token_ids:
                    tokens += len(update.token_ids)
                    yield update
                if update.finish_reason or (live.is_complete and prompt_length + tokens > len(live.tiles)):
                    return

    async def _supply(self, call: Any, wanted: dict[int, Media]) -> None:
        one_write = asyncio.Lock()

        async def relay(index: int, media: Media) -> None:
            async with aclosing(self.encode(media)) as responses:
                async for response in responses:
                    piece = decoder_pb2.SpanChunk(index=index, chunk=response.embeddings)
                    async with one_write:
                        await send(call, decoder_pb2.GenerateRequest(span=piece))

        try:
            async with asyncio.TaskGroup() as relays:
                for index, media in wanted.items():
                    relays.create_task(relay(index, media))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


async def _upload(call: Any, media: Media) -> None:
    tiles = await on_media_thread("preprocess", media.preprocess)
    for chunk in to_chunks(_raw(tiles)):
        await send(call, encoder_pb2.EncodeRequest(input=chunk))


def _raw(tiles: NDArray[np.float32]) -> RawTensor:
    return RawTensor(tiles.shape, tiles.dtype.name, tiles.reshape(-1).view("u1").data)
