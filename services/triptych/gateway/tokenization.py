"""POST /tokenize and /detokenize, with the same bodies as vLLM's."""

from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from triptych.core.errors import invalid, renaming_params
from triptych.gateway.calls import call_unary
from triptych.gateway.chat_request import ChatParams, Messages
from triptych.gateway.json_body import BoundedJsonRoute, run_by_size
from triptych.gateway.json_response import json_response
from triptych.gateway.protocol import FailFastList, Int32, OpenAIBaseModel, Text
from triptych.gateway.remote_models import RemoteModel, get_remote_models
from triptych.v1 import tokenizer_pb2
from triptych.v1.inference_pb2 import RawPrompt
from triptych.v1.tokenizer_pb2_grpc import TokenizerServiceStub

router = APIRouter(route_class=BoundedJsonRoute)


class TokenizeRequest(ChatParams):
    """The body of /tokenize: either a raw `prompt`, or `messages` to render with the chat template."""

    noop_values: ClassVar = {"chat_template": ()}

    model: str | None = None
    prompt: Text | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def to_proto(self) -> tokenizer_pb2.TokenizeRequest:
        """Builds the gRPC request, or raises `InvalidRequest`."""
        self.refuse_unsupported()
        if self.messages and self.add_special_tokens:
            raise invalid("add_special_tokens", "with messages, the chat template writes them")
        prompt = None
        if self.prompt is not None:
            prompt = RawPrompt(text=self.prompt, add_special_tokens=self.add_special_tokens)
        request = tokenizer_pb2.TokenizeRequest(
            model=self.model or "",
            prompt=prompt,
            chat=self.to_chat_options(),
            return_token_strs=bool(self.return_token_strs),
        )
        for message in self.messages or ():
            message.add_to(request.messages)
        return request


class DetokenizeRequest(OpenAIBaseModel):
    """The body of /detokenize: the token ids to convert to text."""

    model: str | None = None
    tokens: FailFastList[Int32]


async def tokenize(model: RemoteModel, request: tokenizer_pb2.TokenizeRequest) -> Any:
    """Makes a `Tokenize` call, and returns its response."""
    return await call_unary(
        model, lambda channel, options: TokenizerServiceStub(channel).Tokenize(request, **options)
    )


async def detokenize(model: RemoteModel, request: DetokenizeRequest, param: str) -> str:
    """Returns the text of the request's tokens. An error about a token names the HTTP parameter `param`."""
    request.refuse_unsupported()
    proto = tokenizer_pb2.DetokenizeRequest(model=request.model or "", token_ids=request.tokens)
    with renaming_params({"token_ids": param}):
        response = await call_unary(
            model, lambda channel, options: TokenizerServiceStub(channel).Detokenize(proto, **options)
        )
    return str(response.text)


@router.post("/tokenize")
async def create_tokens(request: TokenizeRequest, raw_request: Request) -> Response:
    """Returns the token ids of a text, or of the prompt that a conversation renders to."""
    model = get_remote_models(raw_request).find(request.model)
    proto = await run_by_size(request.to_proto)
    request.messages = None
    response = await tokenize(model, proto)
    body = {
        "count": len(response.token_ids),
        "max_model_len": model.info.max_model_len,
        "tokens": iter(response.token_ids),
        "token_strs": iter(response.token_strs) if request.return_token_strs else None,
    }
    return json_response(body)


@router.post("/detokenize")
async def create_text(request: DetokenizeRequest, raw_request: Request) -> dict[str, str]:
    """Returns the text of token ids, special tokens included."""
    model = get_remote_models(raw_request).find(request.model)
    return {"prompt": await detokenize(model, request, param="tokens")}
