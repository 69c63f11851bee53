"""The inputs and the parameters that embedding, score and rerank requests share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from pydantic import AliasChoices, BeforeValidator, Field

from triptych.core.errors import RequestError, invalid
from triptych.core.limits import MAX_MESSAGE_PARTS, MAX_POOLING_INPUTS, MAX_TOKENIZE_LENGTH
from triptych.gateway.chat_options import PromptOptions
from triptych.gateway.content_parts import Part
from triptych.gateway.protocol import (
    FailFastList,
    Int32,
    Int64,
    JsonObject,
    MediaText,
    OpenAIBaseModel,
    Text,
    at_most,
)
from triptych.v1 import pooling_pb2

_GRPC_PATH = re.compile(r"(?P<field>\w+)(?P<index>\[\d+\])?(?P<rest>.*)")


class PoolingInput(OpenAIBaseModel):
    """One input: a text, tokens, an image's URL or base64, or content parts as in a chat message."""

    text: Text | None = None
    tokens: Annotated[FailFastList[Int32], at_most(MAX_TOKENIZE_LENGTH)] | None = None
    image: MediaText | None = None
    content: Annotated[FailFastList[Part], at_most(MAX_MESSAGE_PARTS)] | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        """Also refuses an object that has none of the forms, or forms that do not go together."""
        num_forms = sum(each is not None for each in (self.tokens, self.content, self.text or self.image))
        if num_forms > 1 or not self.model_fields_set.intersection(PoolingInput.model_fields):
            raise invalid(path.removesuffix("."), "give a string, or an object with text, image or content")
        super().refuse_unsupported(path)

    def add_to(self, inputs: RepeatedCompositeFieldContainer[pooling_pb2.PoolingInput]) -> None:
        """Appends the gRPC input to a request's. It is built in place, so that no media is copied."""
        input = inputs.add()
        if self.tokens:
            input.tokens.token_ids.extend(self.tokens)
        elif self.content:
            message = input.conversation.messages.add(role="user")
            for part in self.content:
                part.write_to(message.content.add())
        elif self.image:
            message = input.conversation.messages.add(role="user")
            message.content.add().image.url = self.image
            if self.text:
                message.content.add(text=self.text)
        else:
            input.text = self.text or ""


def _wrap_inputs(value: Any) -> Any:
    """Converts one input, or a list of them in any of their short forms, to a list of objects."""
    is_token_list = isinstance(value, list) and value and isinstance(value[0], int)
    inputs = value if isinstance(value, list) and not is_token_list else [value]
    if len(inputs) > MAX_POOLING_INPUTS:
        raise ValueError(f"there are more than the limit of {MAX_POOLING_INPUTS}")
    for index, each in enumerate(inputs):
        if not isinstance(each, str | list | dict):
            raise ValueError(f"item {index} must be a string, a list of tokens or an object")
    forms: dict[type, str] = {str: "text", list: "tokens"}
    return [{forms[type(each)]: each} if type(each) in forms else each for each in inputs]


PoolingInputs = Annotated[
    FailFastList[PoolingInput],
    BeforeValidator(
        _wrap_inputs,
        json_schema_input_type=str | PoolingInput | list[int] | list[str | list[int] | PoolingInput],
    ),
]


class PoolingParams(PromptOptions):
    """The parameters of every request to a model that embeds or reranks."""

    ignored_params = ("request_id", "user")
    noop_values: ClassVar[dict[str, tuple[Any, ...]]] = {
        "chat_template": (),
        "truncation_side": ("right",),
    }

    model: str | None = None
    truncate_prompt_tokens: Int32 | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "activation", "normalize")
    )
    cache_salt: Text | None = None
    priority: Int64 | None = None
    prompt_name: Text | None = None
    include_timings: bool | None = None

    def to_pooling_params(self) -> pooling_pb2.PoolingParams:
        return pooling_pb2.PoolingParams(
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            add_special_tokens=self.add_special_tokens,
            use_activation=self.use_activation,
            cache_salt=self.cache_salt or "",
            priority=self.priority or 0,
            prompt_name=self.prompt_name,
            chat=self.new_chat_options(),
        )


def add_inputs(
    inputs: Sequence[PoolingInput], messages: RepeatedCompositeFieldContainer[pooling_pb2.PoolingInput]
) -> None:
    for input in inputs:
        input.add_to(messages)


@contextmanager
def naming_inputs(names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors in the block name an input by its HTTP path. `names` maps gRPC's lists to HTTP's.

    The HTTP fields "messages" and "query" each hold one input, and so have no index of it.
    """
    try:
        yield
    except RequestError as error:
        path = _GRPC_PATH.fullmatch(error.param or "")
        if not path or path["field"] not in names:
            raise
        name = names[path["field"]]
        if name == "messages":
            param = path["rest"].removeprefix(".") or name
        else:
            index = "" if name == "query" else path["index"] or ""
            param = name + index + re.sub(r"^\.messages(\[0\])?", "", path["rest"])
        raise type(error)(param + error.message.removeprefix(path[0]), param) from None


def format_usage(usage: pooling_pb2.PoolingUsage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "total_tokens": usage.prompt_tokens,
        "completion_tokens": 0,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
