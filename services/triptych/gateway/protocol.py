"""The base of every request body, and the sampling parameters that chat and completions have in common.

A model's class name is its name in the OpenAPI schema, which is public, and its docstring is the description.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from triptych.core.errors import invalid
from triptych.core.json_text import min_json_length
from triptych.core.limits import MAX_JSON_FIELD_LENGTH, MAX_OBJECT_FIELDS, MAX_TEXT_BYTES
from triptych.core.sizes import format_size
from triptych.gateway.errors import from_pydantic_error
from triptych.v1.inference_pb2 import SamplingParams, StructuredOutput, TextChoice

T = TypeVar("T")

_MAX_KEY_LENGTH = 100


@dataclass
class _TextBudget:
    """The validation context of one request, which counts down the bytes of text that it may still have."""

    num_bytes: int = MAX_TEXT_BYTES


def _count_text(num_bytes: int, info: ValidationInfo) -> None:
    if info.context is None:
        return
    info.context.num_bytes -= num_bytes
    if info.context.num_bytes < 0:
        raise ValueError(f"the request has more than the limit of {format_size(MAX_TEXT_BYTES)} of text")


def _check_text(text: str, info: ValidationInfo) -> str:
    """Counts a text, and refuses one with a lone surrogate, which JSON can carry but protobuf cannot."""
    _count_text(len(text), info)
    if not text.isascii():
        try:
            num_bytes = len(text.encode())
        except UnicodeEncodeError:
            raise ValueError("it has half of a surrogate pair, which is not text") from None
        _count_text(num_bytes - len(text), info)
    return text


def _check_media(text: str, info: ValidationInfo) -> str:
    return text if text.isascii() else _check_text(text, info)


def check_json_length(value: Any) -> int:
    """Refuses a value that is too long to pass on as JSON text. Returns a lower bound on its length."""
    length = min_json_length(value)
    if length > MAX_JSON_FIELD_LENGTH:
        raise ValueError(f"it is longer than the limit of {MAX_JSON_FIELD_LENGTH} characters")
    return length


def _check_json_field(value: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    _count_text(check_json_length(value), info)
    return value


def _clamp_to_int32(value: Any) -> Any:
    return min(value, 2**31 - 1) if isinstance(value, int | float) else value


def at_most(limit: int) -> BeforeValidator:
    """Returns a validator that refuses a list of more than `limit` elements before any is validated."""

    def check_length(value: Any) -> Any:
        if isinstance(value, list) and len(value) > limit:
            raise ValueError(f"there are more than the limit of {limit}")
        return value

    return BeforeValidator(check_length)


Text = Annotated[str, AfterValidator(_check_text)]
"""A string that can be encoded as UTF-8, and counts towards the request's limit on text."""
MediaText = Annotated[str, AfterValidator(_check_media)]
"""A URL or base64. As long as it is ASCII, only the size of the body bounds it."""
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenLimit = Annotated[Int32, BeforeValidator(_clamp_to_int32)]
"""A limit on an answer's length. One that is past int32 is also past every context, so it is clamped."""
FailFastList = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first bad element, since only one error is reported."""
JsonObject = dict[str, Any]
JsonField = Annotated[JsonObject, AfterValidator(_check_json_field)]
"""A JSON object of a request, such as a schema, that is passed on as text."""


def to_json_text(value: Any) -> str:
    """Serializes a value for a proto field that holds JSON, and None as the empty string.

    Such fields are strings, not `Struct`s, to keep the order of a schema's properties.
    """
    if value is None:
        return ""
    return json.dumps(value, separators=(",", ":"))


class OpenAIBaseModel(BaseModel):
    """A JSON object of a request. A parameter that it does not declare is refused by name, not dropped."""

    model_config = ConfigDict(extra="allow")

    ignored_params: ClassVar[tuple[str, ...]] = ()
    """Unsupported parameters that are accepted with any value, because they cannot change the answer."""
    noop_values: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Unsupported parameters that clients send by default, each with the values that turn it off."""

    @classmethod
    def from_json_value(cls, value: Any) -> Self:
        """Validates a parsed request within the limit on text, or raises `InvalidRequest`."""
        try:
            return cls.model_validate(value, context=_TextBudget())
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise from_pydantic_error(first["loc"], first["msg"]) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_params(cls, value: Any) -> Any:
        """Refuses an object with too many fields, and frees the ignored ones, which may be of any size."""
        if not isinstance(value, dict):
            return value
        if len(value) > MAX_OBJECT_FIELDS:
            raise ValueError(f"it has more than the limit of {MAX_OBJECT_FIELDS} fields")
        return {name: member for name, member in value.items() if name not in cls.ignored_params}

    def refuse_unsupported(self, path: str = "") -> None:
        """Raises `InvalidRequest` for the first unsupported parameter of this object or a nested one.

        `path` is this object's place in the request with a trailing dot, such as `messages[0].`.
        """
        for name, value in (self.model_extra or {}).items():
            if value is None:
                continue
            noop_values = self.noop_values.get(name, ())
            if value in noop_values:
                continue
            problem = "this parameter is not supported"
            if noop_values:
                problem += f" with a value other than {json.dumps(noop_values[0])}"
            raise invalid(path + name[:100], problem)

        for name, value in vars(self).items():
            if isinstance(value, OpenAIBaseModel):
                value.refuse_unsupported(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], OpenAIBaseModel):
                for index, element in enumerate(value):
                    element.refuse_unsupported(f"{path}{name}[{index}].")


class StreamOptions(OpenAIBaseModel):
    """Whether a streamed response reports token usage: in a last chunk, and also in every chunk."""

    ignored_params = ("include_obfuscation",)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(OpenAIBaseModel):
    """The JSON Schema of a `response_format`. With `strict`, it is enforced in full or refused."""

    ignored_params = ("name", "description")

    json_schema: JsonField = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(OpenAIBaseModel):
    """OpenAI's way to ask for structured output: any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(OpenAIBaseModel):
    """vLLM's way to ask for structured output. At most one field may be set."""

    ignored_params = ("disable_fallback", "disable_any_whitespace")
    noop_values: ClassVar = {"disable_additional_properties": (False,)}

    json_schema: JsonField | Text | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Text | None = None
    choice: FailFastList[Text] | None = None


def _wrap_stop_string(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _check_key_lengths(logit_bias: Any) -> Any:
    """Refuses a key that is too long for a token id, since pydantic would copy all of it into its error."""
    if isinstance(logit_bias, dict) and any(len(str(key)) > _MAX_KEY_LENGTH for key in logit_bias):
        raise ValueError("its keys must be token ids")
    return logit_bias


class GenerationParams(OpenAIBaseModel):
    """The parameters that `ChatRequest` and `CompletionRequest` both have: all but the prompt."""

    ignored_params = (
        "guided_decoding_backend",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )
    noop_values: ClassVar[dict[str, tuple[Any, ...]]] = {
        "bad_words": ([],),
        "best_of": (1,),
        "length_penalty": (1,),
        "priority": (0,),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (False, True),
        "use_beam_search": (False,),
    }

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # Older vLLM clients send these three in place of `structured_outputs`.
    guided_json: JsonField | Text | None = None
    guided_regex: Text | None = None
    guided_choice: FailFastList[Text] | None = None

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: Text | None = None
    max_completion_tokens: TokenLimit | None = None

    # Each field below is copied to the field of the same name in `SamplingParams`.
    n: Int32 | None = None
    max_tokens: TokenLimit | None = None
    min_tokens: TokenLimit | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: (
        Annotated[dict[Int32, float], Field(fail_fast=True), BeforeValidator(_check_key_lengths)] | None
    ) = None
    stop: Annotated[
        FailFastList[Text] | None,
        BeforeValidator(_wrap_stop_string, json_schema_input_type=str | list[str] | None),
    ] = None
    stop_token_ids: FailFastList[Int32] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    def param_names(self) -> dict[str, str]:
        """Maps gRPC field names to the parameters that set them here, so errors name what the client sent."""
        return {
            "structured_output": next(iter(self._requested_structured_outputs()), "response_format"),
            "max_tokens": "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens",
        }

    def to_sampling_params(self, num_logprobs: int | None) -> SamplingParams:
        """Builds the gRPC `SamplingParams`. `num_logprobs` counts the top log-probabilities per token."""
        values: dict[str, Any] = {"logprobs": num_logprobs}
        for name in SamplingParams.DESCRIPTOR.fields_by_name:
            if name in GenerationParams.model_fields:
                values[name] = getattr(self, name)
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**values)

    def to_structured_output(self) -> StructuredOutput | None:
        """Builds the gRPC `StructuredOutput`, or returns None if the answer is free text."""
        requested = self._requested_structured_outputs()
        params = list(requested)
        if len(params) > 1:
            raise invalid(params[1], f"it cannot be combined with {params[0]}")
        return requested[params[0]] if params else None

    def _requested_structured_outputs(self) -> dict[str, StructuredOutput]:
        """Returns every constraint that the request asks for, by the name of the parameter that asks."""
        options = self.structured_outputs or StructuredOutputs(json=None)
        constraints = {
            "response_format": _response_format_constraint(self.response_format),
            "structured_outputs.json": _schema_constraint(options.json_schema),
            "structured_outputs.json_object": _any_object_constraint() if options.json_object else None,
            "structured_outputs.regex": _regex_constraint(options.regex),
            "structured_outputs.choice": _choice_constraint(options.choice),
            "guided_json": _schema_constraint(self.guided_json),
            "guided_regex": _regex_constraint(self.guided_regex),
            "guided_choice": _choice_constraint(self.guided_choice),
        }
        return {param: constraint for param, constraint in constraints.items() if constraint is not None}


def _response_format_constraint(response_format: ResponseFormat | None) -> StructuredOutput | None:
    if response_format is None:
        return None
    named_schema = response_format.json_schema
    if (response_format.type == "json_schema") != bool(named_schema):
        raise invalid("response_format", "the type json_schema, and no other, takes the field json_schema")
    if named_schema:
        schema = to_json_text(named_schema.json_schema)
        return StructuredOutput(json_schema=schema, strict=bool(named_schema.strict))
    if response_format.type == "json_object":
        return _any_object_constraint()
    return None


def _any_object_constraint() -> StructuredOutput | None:
    return _schema_constraint({"type": "object"})


def _schema_constraint(schema: JsonObject | str | None) -> StructuredOutput | None:
    if schema is None:
        return None
    return StructuredOutput(json_schema=schema if isinstance(schema, str) else to_json_text(schema))


def _regex_constraint(pattern: str | None) -> StructuredOutput | None:
    return None if pattern is None else StructuredOutput(regex=pattern)


def _choice_constraint(texts: list[str] | None) -> StructuredOutput | None:
    return None if texts is None else StructuredOutput(choice=TextChoice(texts=texts))
