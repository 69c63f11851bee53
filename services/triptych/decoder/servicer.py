"""DecoderService: one gRPC stream for each request, with embeddings coming in and tokens going out."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from triptych.core.admission import charge_bytes
from triptych.core.errors import RequestError, invalid
from triptych.core.prompt import Prompt
from triptych.core.request_ids import request_id
from triptych.core.sampling import SamplingParams
from triptych.decoder.engine_loop import EngineLoop, RequestOutput, RequestOutputCollector
from triptych.decoder.execution.grammar import GrammarCompiler
from triptych.decoder.scheduling.request import EngineRequest, OutputKind, PromptOutput
from triptych.internal.v1 import decoder_pb2_grpc
from triptych.internal.v1.decoder_pb2 import FinishReason, GenerateRequest, GenerateResponse, Logprobs
from triptych.kernels.raw import to_torch
from triptych.models.planning.memory_plan import EMBEDDING_BYTES
from triptych.rpc.prompts import API_VERSION, from_start
from triptych.rpc.tensors import TensorAssembler

_MAX_SPAN_BYTES = 2 * EMBEDDING_BYTES
_LOGPROBS_PER_MESSAGE = 512
"""About how many of a prompt's log-probabilities, the top ones included, go in one message."""


class DecoderServicer(decoder_pb2_grpc.DecoderServiceServicer):
    """Translates between a tokenizer's stream and the engine loop."""

    def __init__(self, engine_loop: EngineLoop, grammar_compiler: GrammarCompiler) -> None:
        self._engine_loop = engine_loop
        self._grammar_compiler = grammar_compiler
        self._request_ids = itertools.count()

    async def Generate(
        self, request_iterator: AsyncIterator[GenerateRequest], context: Any
    ) -> AsyncIterator[GenerateResponse]:
        """Runs the request in the stream's first message. Closing the stream aborts it."""
        messages = aiter(request_iterator)
        first_message = await anext(messages, GenerateRequest())
        if not first_message.HasField("start"):
            raise invalid("start", "the first message must have it")
        prompt, params = from_start(first_message.start)
        grammar = await self._grammar_compiler.compile(params.grammar) if params.grammar else None
        prompt_output = _plan_prompt_output(prompt, params)
        request = EngineRequest(next(self._request_ids), prompt, params, prompt_output, request_id.get())

        collector = self._engine_loop.add_request(request, grammar)
        awaited_spans: set[int] = set()
        receiver = None
        reported_state = None
        if prompt.spans:
            receiving = self._receive_embeddings(messages, collector, awaited_spans, prompt.is_streaming)
            receiver = asyncio.create_task(receiving)
        try:
            while True:
                output = await collector.get()
                awaited_spans.update(output.spans_to_fetch)
                response = _to_response(output)
                state = collector.timeline.state
                if first_message.start.reports_state and state != reported_state:
                    response.state = state
                    reported_state = state
                elif output == RequestOutput():
                    continue
                if output.get_prompt_output and prompt.alignment:
                    aligned_positions = await asyncio.to_thread(output.get_prompt_output)
                    response.aligned_positions.extend(map(int, aligned_positions))
                elif output.get_prompt_output and prompt.pooling:
                    response.pooled.extend(output.get_prompt_output())
                elif output.get_prompt_output:
                    for scores in _prompt_logprobs_responses(output.get_prompt_output(), params):
                        yield scores
                yield response
                if output.finish_reason:
                    return
        finally:
            if receiver:
                receiver.cancel()
            self._engine_loop.remove_request(request.request_id)

    async def _receive_embeddings(
        self,
        messages: AsyncIterator[GenerateRequest],
        collector: RequestOutputCollector,
        awaited_spans: set[int],
        is_streaming: bool,
    ) -> None:
        """Assembles the embeddings of the spans that were asked for, and hands each to the engine."""
        assemblers: dict[int, TensorAssembler] = {}
        try:
            async for message in messages:
                span_index = message.span.index
                if span_index not in awaited_spans:
                    raise invalid("span", f"the embeddings of span {span_index} were not asked for")
                assembler = assemblers.setdefault(span_index, TensorAssembler(_MAX_SPAN_BYTES))
                embeddings = assembler.add(message.span.chunk)
                if not embeddings:
                    continue
                del assemblers[span_index]
                if not is_streaming:
                    awaited_spans.remove(span_index)
                self._engine_loop.add_embeddings(collector.request_id, span_index, to_torch(embeddings))
            raise invalid("span", "the stream must stay open, since embeddings may be asked for at any time")
        except RequestError as error:
            collector.fail(error)


def _plan_prompt_output(prompt: Prompt, params: SamplingParams) -> PromptOutput | None:
    """Returns what a request wants at its prompt's positions, and charges it the memory of any scores."""
    if prompt.alignment:
        # Attention weights are standardized over all tokens, even those before `alignment.start`.
        return PromptOutput(OutputKind.ALIGN, range(len(prompt.token_ids)))
    if prompt.pooling:
        return PromptOutput(OutputKind.POOL, range(prompt.pooling.start, len(prompt.token_ids)))
    positions = range(prompt.num_resumed_prompt_logprobs, len(prompt.token_ids) - 1)
    if params.prompt_logprobs is None or not positions:
        return None
    # Two float32 values for the prompt's token, and for each of the likeliest.
    charge_bytes(8 * len(positions) * (1 + max(params.prompt_logprobs, 0)))
    return PromptOutput(OutputKind.SCORE, positions)


def _prompt_logprobs_responses(
    positions: Iterable[Any], params: SamplingParams
) -> Iterator[GenerateResponse]:
    remaining = iter(positions)
    batch_size = _LOGPROBS_PER_MESSAGE // (1 + (params.prompt_logprobs or 0))
    while batch := [Logprobs(**vars(each)) for each in itertools.islice(remaining, batch_size)]:
        yield GenerateResponse(prompt_logprobs=batch, api_version=API_VERSION)


def _to_response(output: RequestOutput) -> GenerateResponse:
    response = GenerateResponse(
        token_ids=output.token_ids,
        logprobs=[Logprobs(**vars(logprobs)) for logprobs in output.logprobs],
        spans_to_fetch=output.spans_to_fetch,
        cached_tokens=output.num_cached_tokens,
        api_version=API_VERSION,
    )
    if output.finish_reason:
        response.finish_reason = FinishReason.ValueType(output.finish_reason.value)
    return response
