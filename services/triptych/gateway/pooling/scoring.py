"""POST /score in vLLM's shape, and /rerank in the shape that Jina's and Cohere's APIs have in common."""

import time
from typing import Annotated, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from triptych.core.errors import invalid
from triptych.core.request_ids import request_id
from triptych.gateway.calls import call_unary
from triptych.gateway.json_body import BoundedJsonRoute, run_by_size
from triptych.gateway.json_response import json_response
from triptych.gateway.pooling.inputs import (
    PoolingInput,
    PoolingInputs,
    PoolingParams,
    add_inputs,
    format_usage,
    naming_inputs,
)
from triptych.gateway.protocol import Int32, JsonObject, Text
from triptych.gateway.remote_models import RemoteModel, get_remote_models
from triptych.v1 import pooling_pb2
from triptych.v1.inference_pb2 import TASK_SCORE
from triptych.v1.inference_pb2_grpc import InferenceServiceStub

router = APIRouter(route_class=BoundedJsonRoute)

_QUERY_FIELDS = ("queries", "text_1", "data_1")
_DOCUMENT_FIELDS = ("documents", "text_2", "data_2", "items")


class ScoreParams(PoolingParams):
    """The parameters that score and rerank requests share."""

    instruction: Text | None = None
    max_tokens_per_doc: Int32 | None = None

    def to_proto(self, query_field: str, document_field: str) -> pooling_pb2.ScoreRequest:
        """Builds the gRPC request from the inputs in these two fields, or raises `InvalidRequest`."""
        self.refuse_unsupported()
        request = pooling_pb2.ScoreRequest(
            model=self.model or "",
            params=self.to_pooling_params(),
            instruction=self.instruction or "",
            max_tokens_per_doc=self.max_tokens_per_doc,
        )
        add_inputs(getattr(self, query_field), request.queries)
        add_inputs(getattr(self, document_field), request.documents)
        return request

    async def score(
        self, model: RemoteModel, query_field: str, document_field: str
    ) -> pooling_pb2.ScoreResponse:
        proto = await run_by_size(self.to_proto, query_field, document_field)
        with naming_inputs({"queries": query_field, "documents": document_field}):
            response: pooling_pb2.ScoreResponse = await call_unary(
                model, lambda channel, options: InferenceServiceStub(channel).Score(proto, **options)
            )
        return response


class ScoreRequest(ScoreParams):
    """The body of /score: one query or one for each document, under any of vLLM's names for the two."""

    queries: PoolingInputs | None = None
    text_1: PoolingInputs | None = None
    data_1: PoolingInputs | None = None
    documents: PoolingInputs | None = None
    text_2: PoolingInputs | None = None
    data_2: PoolingInputs | None = None
    items: PoolingInputs | None = None

    def given_field(self, names: tuple[str, ...]) -> str:
        """Returns the one of these fields that the request has."""
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise invalid(names[0], f"give exactly one of {', '.join(names)}")
        return given[0]


class RerankRequest(ScoreParams):
    """The body of /rerank: the documents to order by their relevance to a query."""

    noop_values: ClassVar = PoolingParams.noop_values | {
        "max_chunks_per_doc": (1,),
        "rank_fields": (["text"],),
    }

    query: PoolingInputs
    documents: PoolingInputs
    top_n: Annotated[Int32, Field(ge=0)] | None = None
    return_documents: bool | None = None


@router.post("/score")
@router.post("/v1/score")
async def create_score(request: ScoreRequest, raw_request: Request) -> Response:
    """Scores each document for its query: with a reranker, or by the cosine of two embeddings."""
    model = get_remote_models(raw_request).find(request.model, TASK_SCORE)
    response = await request.score(
        model, request.given_field(_QUERY_FIELDS), request.given_field(_DOCUMENT_FIELDS)
    )
    body = {
        "id": f"score-{request_id.get()}",
        "object": "list",
        "created": int(time.time()),
        "model": request.model or model.name,
        "data": (
            {"index": index, "object": "score", "score": score} for index, score in enumerate(response.scores)
        ),
        "usage": format_usage(response.usage),
    }
    return json_response(body)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(request: RerankRequest, raw_request: Request) -> Response:
    """Returns the documents in the order of their relevance to the query, or only the `top_n`."""
    model = get_remote_models(raw_request).find(request.model, TASK_SCORE)
    if len(request.query) != 1:
        raise invalid("query", "give exactly one; /v1/score takes one for each document")
    response = await request.score(model, "query", "documents")
    scores = response.scores[:]
    ranking = sorted(range(len(scores)), key=lambda index: -scores[index])

    def format_result(index: int) -> JsonObject:
        result: JsonObject = {"index": index, "relevance_score": scores[index]}
        if request.return_documents is not False:
            result["document"] = _format_document(request.documents[index])
        return result

    body = {
        "id": f"rerank-{request_id.get()}",
        "model": request.model or model.name,
        "results": map(format_result, ranking[: request.top_n or None]),
        "usage": format_usage(response.usage),
    }
    return json_response(body)


def _format_document(document: PoolingInput) -> JsonObject:
    """Returns a document as it was sent, with content parts under vLLM's name."""
    fields = document.model_dump(exclude_none=True)
    return {"multi_modal": fields["content"]} if "content" in fields else fields
