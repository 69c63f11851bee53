"""/tokenize and /detokenize, in vLLM's shape."""

import asyncio
from typing import Any

from triptych.core.errors import invalid, renaming_params
from triptych.gateway.backends import Backend
from triptych.gateway.requests.conversation import Conversation
from triptych.gateway.requests.messages import Message
from triptych.gateway.requests.parameters import Int32, Items, Parameters, Text
from triptych.v1 import tokenizer_pb2
from triptych.v1.inference_pb2 import RawPrompt
from triptych.v1.tokenizer_pb2_grpc import TokenizerServiceStub


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: Text | None = None
    messages: Items[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def to_proto(self) -> tokenizer_pb2.TokenizeRequest:
        self.refuse_unsupported()
        if self.messages and self.add_special_tokens:
            raise invalid("add_special_tokens", "with messages, the chat template writes them")
        prompt = RawPrompt(text=self.prompt or "", add_special_tokens=self.add_special_tokens)
        return tokenizer_pb2.TokenizeRequest(
            model=self.model or "",
            prompt=None if self.prompt is None else prompt,
            return_token_strs=bool(self.return_token_strs),
            **self.conversation_fields(self.messages or ()),
        )


class DetokenizeRequest(Parameters):
    model: str | None = None
    tokens: Items[Int32]


async def tokenize(backend: Backend, request: TokenizeRequest) -> dict[str, Any]:
    message = await asyncio.to_thread(request.to_proto)
    response = await backend.ask(
        lambda channel, options: TokenizerServiceStub(channel).Tokenize(message, **options)
    )
    return {
        "count": len(response.token_ids),
        "max_model_len": backend.model.max_model_len,
        "tokens": list(response.token_ids),
        "token_strs": list(response.token_strs) if request.return_token_strs else None,
    }


async def detokenize(backend: Backend, request: DetokenizeRequest, param: str = "tokens") -> str:
    request.refuse_unsupported()
    message = tokenizer_pb2.DetokenizeRequest(model=request.model or "", token_ids=request.tokens)
    with renaming_params({"token_ids": param}):
        response = await backend.ask(
            lambda channel, options: TokenizerServiceStub(channel).Detokenize(message, **options)
        )
    return str(response.text)
