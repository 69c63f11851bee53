"""Runs a request's items on the encoders and decoders, and makes embeddings or scores of their results."""

import functools
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing

import numpy as np
from numpy.typing import NDArray

from triptych.core.errors import InternalError
from triptych.core.prompt import TokenizedText
from triptych.core.streams import task_group
from triptych.models.processing import MediaItem
from triptych.tokenizer.pooling.items import PoolingItem
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.v1.pooling_pb2 import PoolingUsage

Rows = NDArray[np.float32]

_MAX_CONCURRENT_CALLS = 32
"""The most calls of one request that are at the other stages at once. Each counts against their limit."""
_TOKENS_PER_CALL = 8192
_TEXTS_PER_CALL = 256
_MIN_NORM = 1e-12


class PoolingRun:
    """The calls for one request's items."""

    def __init__(self, pipeline: Pipeline, items: Sequence[PoolingItem], cache_salt: str) -> None:
        self._pipeline = pipeline
        self._items = items
        self._cache_salt = cache_salt
        self._rows: dict[int, Rows] = {}
        self.usage = PoolingUsage(prompt_tokens=sum(item.num_tokens for item in items))

    async def rows(self) -> Rows:
        """Returns [num_items, width]: each item's pooled vector or logits. A failure cancels the rest."""
        calls = list(self._plan_calls())
        pending = iter(calls)

        async def work() -> None:
            for call in pending:
                await call()

        async with task_group() as tasks:
            for _ in calls[1:_MAX_CONCURRENT_CALLS]:
                tasks.create_task(work())
            await work()
        rows = np.stack([self._rows.pop(index) for index in range(len(self._items))])
        if not np.isfinite(rows).all():
            raise InternalError("the model's result is not finite; a wider --dtype may help")
        return rows

    def _plan_calls(self) -> Iterator[Callable[[], Awaitable[None]]]:
        """Yields a call for each image, for each decoder request and for each group of texts."""
        texts: dict[int, TokenizedText] = {}
        num_tokens = 0
        for index, item in enumerate(self._items):
            if isinstance(item.work, MediaItem):
                yield functools.partial(self._run_image, index, item.work)
            elif isinstance(item.work, ProcessedRequest):
                yield functools.partial(self._run_decoder, index, item.work)
            else:
                texts[index] = item.work
                num_tokens += len(item.work.token_ids)
            if num_tokens >= _TOKENS_PER_CALL or len(texts) == _TEXTS_PER_CALL:
                yield functools.partial(self._run_texts, texts)
                texts = {}
                num_tokens = 0
        if texts:
            yield functools.partial(self._run_texts, texts)

    async def _run_texts(self, texts: dict[int, TokenizedText]) -> None:
        results = await self._pipeline.encode_texts(list(texts.values()), self._cache_salt)
        for index, (values, cache_hit) in zip(texts, results, strict=True):
            self._rows[index] = np.frombuffer(values, np.float32)
            self.usage.cached_tokens += cache_hit * self._items[index].num_tokens

    async def _run_image(self, index: int, item: MediaItem) -> None:
        async with aclosing(self._pipeline.encode(item)) as responses:
            # One embedding fits one chunk.
            [response] = [each async for each in responses]
        chunk = response.embeddings
        if chunk.dtype == "bfloat16":
            self._rows[index] = (np.frombuffer(chunk.data, np.uint16).astype(np.uint32) << 16).view(
                np.float32
            )
        else:
            self._rows[index] = np.frombuffer(chunk.data, chunk.dtype).astype(np.float32)
        self.usage.cached_tokens += response.cache_hit

    async def _run_decoder(self, index: int, request: ProcessedRequest) -> None:
        async with aclosing(self._pipeline.generate(request)) as outputs:
            [output] = [each async for each in outputs]
        self._rows[index] = np.array(output.pooled, np.float32)
        self.usage.cached_tokens += output.cached_tokens


def normalize(vectors: Rows) -> Rows:
    """Scales each row to length 1."""
    normalized: Rows = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=_MIN_NORM)
    return normalized


def cosines(vectors: Rows, num_queries: int) -> Rows:
    """Returns each document's cosine with its query. The queries' rows come first."""
    unit_vectors = normalize(vectors)
    scores: Rows = (unit_vectors[:num_queries] * unit_vectors[num_queries:]).sum(axis=1)
    return scores


def relevance(logits: Rows, has_sigmoid: bool) -> list[float]:
    """Returns a reranker's scores, from one logit for each pair or from those of "no" and "yes"."""
    margins = (logits[:, -1] - logits[:, :-1].sum(axis=1)).tolist()
    return [0.5 * (1 + math.tanh(margin / 2)) if has_sigmoid else margin for margin in margins]
