"""OpenAI's chat request, and its translation to GenerateRequest."""

import base64
import binascii
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator

from triptych.core.errors import invalid
from triptych.gateway.parameters import Int32, Int64, Parameters, Text
from triptych.v1 import content_pb2
from triptych.v1.inference_pb2 import GenerateRequest, SamplingParams


class ImageUrl(BaseModel):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class Part(BaseModel):
    type: str
    text: Text | None = None
    image_url: Annotated[
        ImageUrl | None, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)
    ] = None

    def to_proto(self, param: str) -> content_pb2.ContentPart:
        if self.type == "text" and self.text is not None:
            return content_pb2.ContentPart(text=self.text)
        if self.type == "image_url" and self.image_url:
            low = self.image_url.detail == "low"
            detail = content_pb2.IMAGE_DETAIL_LOW if low else content_pb2.IMAGE_DETAIL_UNSPECIFIED
            image = content_pb2.Image(data=_read_data_url(self.image_url.url, param), detail=detail)
            return content_pb2.ContentPart(image=image)
        if self.type in ("text", "image_url"):
            raise invalid(param, f"a part of the type {self.type} needs the field {self.type}")
        raise invalid(
            param, f"parts of the type {self.type[:40]!r} are not supported, only text and image_url"
        )


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Parameters):
    without_effect = ("name", "tool_call_id", "annotations", "refusal")
    neutral: ClassVar = {"tool_calls": ([],)}

    role: Text
    content: Annotated[list[Part] | None, BeforeValidator(_as_parts)] = None

    def to_proto(self, param: str) -> content_pb2.Message:
        self.refuse_unsupported(f"{param}.")
        parts = [part.to_proto(f"{param}.content[{index}]") for index, part in enumerate(self.content or ())]
        return content_pb2.Message(role=self.role, content=parts)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(Parameters):
    without_effect = (
        "metadata",
        "parallel_tool_calls",
        "prompt_cache_key",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )
    neutral: ClassVar = {
        "frequency_penalty": (0,),
        "logprobs": (False,),
        "modalities": (["text"],),
        "n": (1,),
        "presence_penalty": (0,),
        "response_format": ({"type": "text"},),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
    }

    model: str
    messages: list[Message]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: Int32 | None = None
    max_tokens: Int32 | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    seed: Int64 | None = None
    stop: Annotated[
        list[Text] | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)
    ] = None
    ignore_eos: bool | None = None
    logit_bias: dict[Int32, float] | None = None
    cache_salt: Text | None = None

    def to_proto(self) -> GenerateRequest:
        self.refuse_unsupported()
        return GenerateRequest(
            model=self.model,
            messages=[message.to_proto(f"messages[{index}]") for index, message in enumerate(self.messages)],
            cache_salt=self.cache_salt or "",
            sampling=SamplingParams(
                max_tokens=self.max_tokens
                if self.max_completion_tokens is None
                else self.max_completion_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                seed=self.seed,
                stop=self.stop,
                ignore_eos=bool(self.ignore_eos),
                logit_bias=self.logit_bias,
            ),
        )


def _read_data_url(url: str, param: str) -> bytes:
    header, comma, payload = url.partition(",")
    header = header.strip().lower()
    if not (comma and header.startswith("data:") and header.endswith(";base64")):
        raise invalid(
            param, "send the picture as a URL of the form data:image/jpeg;base64,...; others are not fetched"
        )
    try:
        # Line breaks are passed over, and spare padding makes up for missing padding.
        return base64.b64decode(payload + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise invalid(param, "the data URL is not valid base64") from None
