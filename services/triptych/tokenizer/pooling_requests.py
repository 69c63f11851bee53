"""Serves Embed and Score: validates a request, prepares its items, runs them and shapes the result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from triptych.core.admission import record_bytes
from triptych.core.errors import InvalidRequest, invalid
from triptych.core.limits import MAX_POOLING_ATTACHMENTS, MAX_POOLING_INPUTS, MAX_RESPONSE_BYTES
from triptych.core.settings import Settings
from triptych.core.sizes import MIB
from triptych.tokenizer import validation
from triptych.tokenizer.input_processor import InputProcessor
from triptych.tokenizer.media.request_media import RequestMedia
from triptych.tokenizer.media.sources import MediaSource
from triptych.tokenizer.pooling.items import ItemBuilder, PoolingItem
from triptych.tokenizer.pooling.runner import PoolingRun, Rows, cosines, normalize, relevance
from triptych.tokenizer.pooling.text_tokenizer import LengthLimit
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.thread_pools import run_text_by_size
from triptych.tokenizer.truncation import check_truncation
from triptych.v1.pooling_pb2 import (
    Embedding,
    EmbedRequest,
    EmbedResponse,
    PoolingInput,
    PoolingParams,
    PoolingUsage,
    ScoreRequest,
    ScoreResponse,
)
from triptych.v1.timings_pb2 import Timings

_MESSAGE_BYTES = 1 * MIB
_FLOAT_BYTES = 4

_Inputs = Mapping[str, Sequence[PoolingInput]]
"""A request's lists of inputs, by the names of their fields."""


class PoolingRequests:
    """Refuses a request if any of its inputs is bad, before another service sees it."""

    def __init__(
        self, model: ServedModel, settings: Settings, input_processor: InputProcessor, pipeline: Pipeline
    ) -> None:
        self._model = model
        self._settings = settings
        self._input_processor = input_processor
        self._pipeline = pipeline

    async def embed(self, request: EmbedRequest) -> tuple[Rows, PoolingUsage]:
        """Returns [num_inputs, dimensions] embeddings."""
        pooling = self._model.require_pooling("embed")
        dimensions = min(pooling.spec.dimensions or pooling.width, pooling.width)
        if request.HasField("dimensions"):
            dimensions = request.dimensions
        if not 1 <= dimensions <= pooling.width:
            raise invalid("dimensions", f"must be from 1 to this model's {pooling.width}, not {dimensions}")
        inputs = {"inputs": request.inputs}
        sources = await run_text_by_size(self._validate, inputs, request.params)
        items = await self._prepare(sources, self._items_to_embed, inputs, request.params)
        vectors, usage = await self._run(items, request.params)
        vectors = vectors[:, :dimensions]
        if _uses_activation(request.params, pooling.spec.normalize):
            vectors = normalize(vectors)
        return vectors, usage

    async def score(self, request: ScoreRequest) -> ScoreResponse:
        """Returns a reranker's scores, or an embedder's cosines."""
        pooling = self._model.require_pooling("score")
        num_queries = len(request.queries)
        inputs = {"queries": request.queries, "documents": request.documents}
        sources = await run_text_by_size(self._validate, inputs, request.params)
        if num_queries not in (1, len(request.documents)):
            raise invalid("queries", f"give one, or one for each of the {len(request.documents)} documents")
        if request.instruction and not (pooling.spec.task == "score" and pooling.prompt_builder):
            raise invalid("instruction", "this model's input has no place for one")
        if request.HasField("max_tokens_per_doc") and request.max_tokens_per_doc < 1:
            raise invalid("max_tokens_per_doc", f"must be at least 1, not {request.max_tokens_per_doc}")
        items = await self._prepare(sources, self._items_to_score, request)
        rows, usage = await self._run(items, request.params)
        if pooling.spec.task == "embed":
            return ScoreResponse(
                scores=cosines(rows[:, : pooling.spec.dimensions], num_queries).tolist(), usage=usage
            )
        has_sigmoid = _uses_activation(request.params, pooling.spec.has_sigmoid)
        return ScoreResponse(scores=relevance(rows, has_sigmoid), usage=usage)

    async def _prepare(
        self, sources: Mapping[str, MediaSource], build: Callable[..., list[PoolingItem]], *args: Any
    ) -> list[PoolingItem]:
        assert self._model.pooling
        # A chat template takes milliseconds for each input, however short.
        if sources or self._model.pooling.prompt_builder:
            return await self._input_processor.fetch_and_run(sources, build, *args)
        return await run_text_by_size(build, *args)

    async def _run(self, items: Sequence[PoolingItem], params: PoolingParams) -> tuple[Rows, PoolingUsage]:
        run = PoolingRun(self._pipeline, items, params.cache_salt)
        rows = await run.rows()
        record_bytes(rows.nbytes)
        return rows, run.usage

    def _validate(self, inputs: _Inputs, params: PoolingParams) -> dict[str, MediaSource]:
        """Makes the checks that need neither media nor tokens. Returns the media by path in the request."""
        validation.check_cache_salt(params.cache_salt)
        if params.chat.tools:
            raise invalid("tools", "a model that embeds or scores takes none")
        if self._settings.scheduling_policy != "priority":
            params.priority = 0
        assert self._model.pooling
        max_inputs = min(MAX_POOLING_INPUTS, MAX_RESPONSE_BYTES // (self._model.pooling.width * _FLOAT_BYTES))
        sources: dict[str, MediaSource] = {}
        for name, members in inputs.items():
            if not members:
                raise invalid(name, "there must be at least one")
            if len(members) > max_inputs:
                raise invalid(name, f"there are more than the limit of {max_inputs}")
            for index, input in enumerate(members):
                sources |= self._validate_input(input, f"{name}[{index}]")
                if len(sources) > MAX_POOLING_ATTACHMENTS:
                    raise invalid(
                        name, f"they have more than the limit of {MAX_POOLING_ATTACHMENTS} attachments"
                    )
        return sources

    def _validate_input(self, input: PoolingInput, param: str) -> dict[str, MediaSource]:
        if not input.HasField("conversation"):
            if not (input.text or input.tokens.token_ids):
                raise invalid(param, "it is empty")
            return {}
        messages = input.conversation.messages
        try:
            sources = validation.validate_messages(messages, self._model, self._settings)
        except InvalidRequest as error:
            raise InvalidRequest(f"{param}.{error.message}", f"{param}.{error.param}") from None
        if not sources and not any(part.text for message in messages for part in message.content):
            raise invalid(param, "it is empty")
        return {f"{param}.{path}": source for path, source in sources.items()}

    def _items_to_embed(
        self, inputs: _Inputs, params: PoolingParams, media: RequestMedia | None = None
    ) -> list[PoolingItem]:
        builder = self._item_builder(params, media)
        return [
            builder.to_embed(input, f"{name}[{index}]")
            for name, members in inputs.items()
            for index, input in enumerate(members)
        ]

    def _items_to_score(self, request: ScoreRequest, media: RequestMedia | None = None) -> list[PoolingItem]:
        assert self._model.pooling
        for document in request.documents if request.max_tokens_per_doc else ():
            if document.text:
                document.text = self._model.vocabulary.first_tokens(document.text, request.max_tokens_per_doc)
        inputs = {"queries": request.queries, "documents": request.documents}
        if self._model.pooling.spec.task == "embed":
            return self._items_to_embed(inputs, request.params, media)
        builder = self._item_builder(request.params, media)
        return builder.to_rerank(request.queries, request.documents, request.instruction)

    def _item_builder(self, params: PoolingParams, media: RequestMedia | None) -> ItemBuilder:
        model = self._model
        assert model.pooling
        limit = _resolve_limit(params, model.context_length)
        return ItemBuilder(model.pooling, model.vocabulary, model.vocab_size, params, limit, media)


def embed_responses(vectors: Rows, usage: PoolingUsage, timings: Timings) -> Iterator[EmbedResponse]:
    """Yields the messages of an Embed call."""
    rows_per_message = max(_MESSAGE_BYTES // (vectors.shape[1] * _FLOAT_BYTES), 1)
    for start in range(0, len(vectors), rows_per_message):
        rows = vectors[start : start + rows_per_message].tolist()
        yield EmbedResponse(embeddings=[Embedding(values=row) for row in rows], usage=usage, timings=timings)


def _uses_activation(params: PoolingParams, default: bool) -> bool:
    return params.use_activation if params.HasField("use_activation") else default


def _resolve_limit(params: PoolingParams, context_length: int) -> LengthLimit:
    if not params.HasField("truncate_prompt_tokens"):
        return LengthLimit(context_length, truncates=False)
    num_tokens = params.truncate_prompt_tokens
    check_truncation(num_tokens)
    max_tokens = context_length if num_tokens == -1 else min(num_tokens, context_length)
    return LengthLimit(max_tokens, truncates=True)
