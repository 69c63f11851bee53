"""POST /v1/embeddings: OpenAI's request, with vLLM's `messages` form for images."""

import base64
import time
from array import array
from typing import ClassVar, Literal

from fastapi import APIRouter, Request, Response

from triptych.core.errors import invalid
from triptych.core.request_ids import request_id
from triptych.gateway.calls import call_for_all
from triptych.gateway.chat_request import Messages
from triptych.gateway.json_body import BoundedJsonRoute, run_by_size
from triptych.gateway.json_response import json_response
from triptych.gateway.pooling.inputs import (
    PoolingInputs,
    PoolingParams,
    add_inputs,
    format_usage,
    naming_inputs,
)
from triptych.gateway.protocol import Int32, JsonObject
from triptych.gateway.remote_models import get_remote_models
from triptych.v1.inference_pb2 import TASK_EMBED
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.pooling_pb2 import Embedding, EmbedRequest

router = APIRouter(route_class=BoundedJsonRoute)


class EmbeddingRequest(PoolingParams):
    """The body of /v1/embeddings: either `input`, or `messages` to embed as one input."""

    noop_values: ClassVar = PoolingParams.noop_values | {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    input: PoolingInputs | None = None
    messages: Messages | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    dimensions: Int32 | None = None
    encoding_format: Literal["float", "base64"] | None = None

    def to_proto(self) -> EmbedRequest:
        """Builds the gRPC request, or raises `InvalidRequest`."""
        self.refuse_unsupported()
        if (self.input is None) == (self.messages is None):
            raise invalid("input", "give either input or messages")
        request = EmbedRequest(
            model=self.model or "", dimensions=self.dimensions, params=self.to_pooling_params()
        )
        if self.add_generation_prompt is not None:
            request.params.chat.add_generation_prompt = self.add_generation_prompt
        request.params.chat.continue_final_message = bool(self.continue_final_message)
        add_inputs(self.input or (), request.inputs)
        if self.messages is not None:
            conversation = request.inputs.add().conversation
            conversation.SetInParent()
            for message in self.messages:
                message.add_to(conversation.messages)
        return request

    def format_embedding(self, index: int, embedding: Embedding) -> JsonObject:
        values = embedding.values[:]
        is_base64 = self.encoding_format == "base64"
        encoded = base64.b64encode(array("f", values)).decode() if is_base64 else values
        return {"object": "embedding", "index": index, "embedding": encoded}


@router.post("/v1/embeddings")
async def create_embedding(request: EmbeddingRequest, raw_request: Request) -> Response:
    """Returns a vector for each text, list of tokens or image, or one for a conversation."""
    model = get_remote_models(raw_request).find(request.model, TASK_EMBED)
    proto = await run_by_size(request.to_proto)
    field = "input" if request.messages is None else "messages"
    request.input = None
    request.messages = None
    with naming_inputs({"inputs": field}):
        responses = await call_for_all(
            model, lambda channel, options: InferenceServiceStub(channel).Embed(proto, **options)
        )
    embeddings = (embedding for response in responses for embedding in response.embeddings)
    body = {
        "id": f"embd-{request_id.get()}",
        "object": "list",
        "created": int(time.time()),
        "model": request.model or model.name,
        "data": (request.format_embedding(*each) for each in enumerate(embeddings)),
        "usage": format_usage(responses[-1].usage),
    }
    return json_response(body)
