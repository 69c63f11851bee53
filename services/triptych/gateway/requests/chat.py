"""The body of /v1/chat/completions."""

from typing import ClassVar

from triptych.core.errors import invalid
from triptych.gateway.requests.conversation import Conversation
from triptych.gateway.requests.generation import Generation
from triptych.gateway.requests.messages import Message
from triptych.gateway.requests.parameters import Int32, Items
from triptych.v1.inference_pb2 import GenerateRequest


class ChatRequest(Generation, Conversation):
    neutral: ClassVar = Generation.neutral | {
        "add_special_tokens": (False,),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
    }

    messages: Items[Message]
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"logprobs": "top_logprobs" if self.top_logprobs else "logprobs"}

    def to_protos(self) -> list[GenerateRequest]:
        self.refuse_unsupported()
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return [self.generate_request(logprobs, **self.conversation_fields(self.messages))]
