"""DecoderService: one stream for each request."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from triptych.core.errors import RequestError, invalid
from triptych.decoder.execution.aligner import Aligner
from triptych.decoder.execution.grammar import GrammarCompiler
from triptych.decoder.execution.runner import Order
from triptych.decoder.loop import EngineLoop, Mailbox
from triptych.decoder.sizing import EMBEDDING_BYTES
from triptych.internal.v1 import decoder_pb2_grpc
from triptych.internal.v1.decoder_pb2 import FinishReason, GenerateRequest, GenerateResponse, Logprobs
from triptych.kernels.raw import to_torch
from triptych.rpc.prompts import from_start
from triptych.rpc.tensors import TensorAssembler


class DecoderServicer(decoder_pb2_grpc.DecoderServiceServicer):
    def __init__(self, loop: EngineLoop, grammars: GrammarCompiler) -> None:
        self._loop, self._grammars = loop, grammars

    async def Generate(
        self, request_iterator: AsyncIterator[GenerateRequest], context: Any
    ) -> AsyncIterator[GenerateResponse]:
        requests = aiter(request_iterator)
        first = await anext(requests, GenerateRequest())
        if not first.HasField("start"):
            raise invalid("start", "the first message must have it")
        prompt, sampling = from_start(first.start)
        grammar = await self._grammars.compile(sampling.grammar) if sampling.grammar else None
        aligner = Aligner(prompt.alignment) if prompt.alignment else None
        mailbox = self._loop.open(Order(prompt, sampling, grammar, aligner))
        wanted: set[int] = set()
        receiving = (
            asyncio.create_task(self._receive(requests, mailbox, wanted, prompt.is_streaming))
            if first.start.spans
            else None
        )
        try:
            while True:
                update = await mailbox.take()
                wanted.update(update.wanted_spans)
                aligned = await asyncio.to_thread(aligner.rows) if aligner and update.finish_reason else ()
                yield GenerateResponse(
                    aligned_positions=aligned,
                    token_ids=update.token_ids,
                    logprobs=[Logprobs(**vars(each)) for each in update.logprobs],
                    wanted_spans=update.wanted_spans,
                    cached_tokens=update.cached_tokens,
                    finish_reason=FinishReason.ValueType(
                        update.finish_reason.value if update.finish_reason else 0
                    ),
                )
                if update.finish_reason:
                    return
        finally:
            if receiving:
                receiving.cancel()
            self._loop.close(mailbox)

    async def _receive(
        self, requests: AsyncIterator[GenerateRequest], mailbox: Mailbox, wanted: set[int], is_live: bool
    ) -> None:
        assemblers: dict[int, TensorAssembler] = defaultdict(lambda: TensorAssembler(2 * EMBEDDING_BYTES))
        try:
            async for request in requests:
                index = request.span.index
                if index not in wanted:
                    raise invalid("span", f"the embeddings of span {index} were not asked for")
                if embeddings := assemblers[index].add(request.span.chunk):
                    del assemblers[index]
                    if not is_live:
                        wanted.remove(index)
                    self._loop.supply(mailbox, index, to_torch(embeddings))
            raise invalid("span", "the stream must stay open, since embeddings may be asked for at any time")
        except RequestError as error:
            mailbox.fail(error)
