"""Builds the requests of `embed`, `score` and `rerank` from Python values, and reads their responses."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

from triptych.client._dicts import JsonObject, to_chat_options, to_message
from triptych.client._messages import message
from triptych.v1.content_pb2 import Audio, ChatOptions, Document, Image, Message, Video
from triptych.v1.pooling_pb2 import (
    Conversation,
    EmbedRequest,
    EmbedResponse,
    PoolingInput,
    PoolingParams,
    ScoreRequest,
)

Input = str | Image | Audio | Video | Document | Message | dict[str, Any] | PoolingInput
"""A text, an attachment, or one message with both. A `PoolingInput` may also hold tokens or messages."""


class Pooling(TypedDict, total=False):
    """The fields of `triptych.v1.PoolingParams`. A field that is omitted or None has its default."""

    truncate_prompt_tokens: int | None
    add_special_tokens: bool | None
    use_activation: bool | None
    cache_salt: str | None
    priority: int | None
    prompt_name: str | None
    chat: ChatOptions | JsonObject | None


class RankedDocument(NamedTuple):
    """A document's place among those that were given to `rerank`, and its relevance."""

    position: int
    score: float


def embed_request(inputs: Input | Iterable[Input], dimensions: int | None, options: Pooling) -> EmbedRequest:
    return EmbedRequest(inputs=_to_protos(inputs), dimensions=dimensions, params=_to_params(options))


def score_request(
    queries: Input | Iterable[Input], documents: Input | Iterable[Input], instruction: str, options: Pooling
) -> ScoreRequest:
    return ScoreRequest(
        queries=_to_protos(queries),
        documents=_to_protos(documents),
        instruction=instruction,
        params=_to_params(options),
    )


def join_vectors(responses: Iterable[EmbedResponse]) -> list[list[float]]:
    return [embedding.values[:] for response in responses for embedding in response.embeddings]


def rank(scores: Sequence[float], top_n: int | None) -> list[RankedDocument]:
    """Orders documents from the most relevant. Equal ones keep their order."""
    if (top_n or 0) < 0:
        raise ValueError(f"top_n must be 0 or more, not {top_n}")
    documents = [RankedDocument(position, score) for position, score in enumerate(scores)]
    return sorted(documents, key=lambda document: -document.score)[: top_n or None]


def _to_params(options: Pooling) -> PoolingParams:
    fields: dict[str, Any] = {**options, "chat": to_chat_options(options.get("chat"))}
    return PoolingParams(**fields)


def _to_protos(inputs: Input | Iterable[Input]) -> list[PoolingInput]:
    if isinstance(inputs, str | dict) or not isinstance(inputs, Iterable):
        return [_to_proto(inputs)]
    return [_to_proto(each) for each in inputs]


def _to_proto(input: Input) -> PoolingInput:
    if isinstance(input, PoolingInput):
        return input
    if isinstance(input, str):
        return PoolingInput(text=input)
    only_message = to_message(input) if isinstance(input, Message | dict) else message("user", input)
    return PoolingInput(conversation=Conversation(messages=[only_message]))
