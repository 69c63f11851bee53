"""The `Generate` calls of an HTTP request. They know no HTTP format, so every dialect uses them."""

import functools
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

import grpc
from fastapi.responses import Response

from triptych.core.admission import charge_bytes, record_bytes
from triptych.core.errors import TooLarge, Unavailable, renaming_params
from triptych.core.limits import MAX_RESPONSE_BYTES
from triptych.core.sizes import format_size
from triptych.core.streams import merge
from triptych.gateway.calls import call_with_failover
from triptych.gateway.exchange import current_exchange
from triptych.gateway.remote_models import RemoteModel
from triptych.rpc.channels import CallOptions
from triptych.v1.inference_pb2 import GenerateRequest, GenerateResponse, Usage
from triptych.v1.inference_pb2_grpc import InferenceServiceStub

UNENFORCED_KEYWORDS_HEADER = "x-unenforced-keywords"
"""The response header that names the keywords of the request's JSON Schemas which are not enforced."""
_LAST_SAMPLING_FIELD_OF_FIRST_RELEASE = 18


class Generation:
    """The `Generate` calls of one HTTP request, one for each prompt. Read it by `stream` or by `collect`.

    Choices are numbered across the calls: prompt `p` has the indices from `p * n` to `p * n + n - 1`.
    """

    def __init__(
        self, model: RemoteModel, requests: Sequence[GenerateRequest], param_names: Mapping[str, str]
    ) -> None:
        """`param_names` maps gRPC field names to the HTTP parameters that an error should name instead."""
        _refuse_if_too_old(model, requests[0])
        # The HTTP body was charged as it arrived, which covers the first request but not the copies.
        charge_bytes(sum(request.ByteSize() for request in requests[1:]))
        self.model_name = requests[0].model or model.name
        self._choices_per_prompt = requests[0].sampling.n or 1
        self.num_choices = len(requests) * self._choices_per_prompt
        self.unenforced_keywords: list[str] = []
        """As in `GenerateResponse`, with the HTTP parameters' names. It is known from the first delta on."""
        self._param_names = param_names
        self._usage_by_prompt: dict[int, Usage] = {}
        self._exchange = current_exchange()
        self._exchange.makes_several_calls |= len(requests) > 1
        self._calls = [
            call_with_failover(model, functools.partial(_start_generate, request)) for request in requests
        ]

    async def stream(self) -> AsyncIterator[GenerateResponse]:
        """Waits for every prompt's first delta, then returns an iterator over all the deltas.

        Waiting lets a refused prompt get its own HTTP status, and not a 200 with an error event.
        """
        self._exchange.start_keepalives()
        deltas = self._merged_deltas()
        first_deltas = []
        while len(self._usage_by_prompt) < len(self._calls):
            first_deltas.append(await anext(deltas))

        async def all_deltas() -> AsyncGenerator[GenerateResponse]:
            for delta in first_deltas:
                yield delta
            async for delta in deltas:
                yield delta

        return all_deltas()

    async def collect(self) -> Iterator[GenerateResponse]:
        """Waits for the calls to end, and returns each choice as one message, in the order of the indices.

        Raises `TooLarge` if the answer is over `MAX_RESPONSE_BYTES`.
        """
        # Serialized, log-probabilities take a quarter of the memory.
        serialized: defaultdict[int, bytearray] = defaultdict(bytearray)
        texts: defaultdict[int, list[str]] = defaultdict(list)
        reasonings: defaultdict[int, list[str]] = defaultdict(list)
        num_bytes = 0
        async with aclosing(self._merged_deltas()) as deltas:
            async for delta in deltas:
                data = delta.SerializeToString()
                num_bytes += len(data)
                if num_bytes > MAX_RESPONSE_BYTES:
                    limit = format_size(MAX_RESPONSE_BYTES)
                    raise TooLarge(f"the answer is larger than {limit}, so it must be streamed", "stream")
                record_bytes(len(data))
                serialized[delta.index] += data
                if delta.text:
                    texts[delta.index].append(delta.text)
                if delta.reasoning:
                    reasonings[delta.index].append(delta.reasoning)

        def join_deltas(index: int) -> GenerateResponse:
            # Parsing joined messages appends their repeated fields, but keeps only the last of each text.
            choice = GenerateResponse.FromString(bytes(serialized.pop(index)))
            choice.text = "".join(texts.pop(index, ()))
            choice.reasoning = "".join(reasonings.pop(index, ()))
            return choice

        return map(join_deltas, sorted(serialized))

    def usage(self) -> Usage:
        """Returns the token counts so far, summed over the prompts."""
        usages = self._usage_by_prompt.values()
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in usages),
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            cached_tokens=sum(usage.cached_tokens for usage in usages),
            reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
        )

    def with_headers(self, response: Response) -> Response:
        """Adds to an HTTP response the headers that the first delta has called for."""
        if self.unenforced_keywords:
            response.headers[UNENFORCED_KEYWORDS_HEADER] = ", ".join(self.unenforced_keywords)
        return response

    def _merged_deltas(self) -> AsyncGenerator[GenerateResponse]:
        return merge([self._prompt_deltas(prompt_index) for prompt_index in range(len(self._calls))])

    async def _prompt_deltas(self, prompt_index: int) -> AsyncGenerator[GenerateResponse]:
        """Yields the deltas of one prompt's call with their choices renumbered, and records its usage."""
        with renaming_params(self._param_names):
            async with aclosing(self._calls[prompt_index]) as deltas:
                async for delta in deltas:
                    self._usage_by_prompt[prompt_index] = delta.usage
                    if delta.finish_reason and self._exchange.makes_several_calls:
                        self._exchange.record.counts = _usage_counts(self.usage())
                    if delta.unenforced_keywords:
                        self.unenforced_keywords = list(map(self._rename_field, delta.unenforced_keywords))
                    delta.index += prompt_index * self._choices_per_prompt
                    yield delta

    def _rename_field(self, keyword: str) -> str:
        field, separator, pointer = keyword.partition("#")
        return self._param_names.get(field, field) + separator + pointer


def _refuse_if_too_old(model: RemoteModel, request: GenerateRequest) -> None:
    """Refuses parameters that a tokenizer of the first release, which names no task, would ignore."""
    if model.info.tasks:
        return
    for field, _ in request.sampling.ListFields():
        if field.number > _LAST_SAMPLING_FIELD_OF_FIRST_RELEASE:
            raise Unavailable(f"a tokenizer is too old for {field.name}; finish the upgrade")


def _usage_counts(usage: Usage) -> dict[str, int]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _start_generate(request: GenerateRequest, channel: grpc.aio.Channel, options: CallOptions) -> Any:
    return InferenceServiceStub(channel).Generate(request, **options)
