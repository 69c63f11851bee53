"""The parameters that chat and completions have in common, with their ways to ask for structured output."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from triptych.core.errors import invalid
from triptych.core.limits import MAX_INT32
from triptych.gateway.protocol import (
    FailFastList,
    Int32,
    JsonField,
    JsonObject,
    OpenAIBaseModel,
    Text,
    TokenLimit,
    to_json_text,
)
from triptych.gateway.sampling_options import SamplingOptions
from triptych.v1.inference_pb2 import SamplingParams, StructuredOutput, TextChoice


def _lift_limit(max_tokens: int) -> int:
    """Reads llama.cpp's values for no limit, and for the context's."""
    return MAX_INT32 if max_tokens in (-1, -2) else max_tokens


MaxTokens = Annotated[TokenLimit, AfterValidator(_lift_limit)]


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
    # llama.cpp's spelling.
    bare_schema: JsonField | None = Field(None, alias="schema")


class StructuredOutputs(OpenAIBaseModel):
    """vLLM's way to ask for structured output. At most one field may be set."""

    ignored_params = ("disable_fallback", "disable_any_whitespace")
    noop_values: ClassVar = {
        "disable_additional_properties": (False,),
        "grammar": (),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: JsonField | Text | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Text | None = None
    choice: FailFastList[Text] | None = None


class GenerationParams(SamplingOptions):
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

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # Older vLLM clients send these three in place of `structured_outputs`.
    guided_json: JsonField | Text | None = None
    guided_regex: Text | None = None
    guided_choice: FailFastList[Text] | None = None
    # llama.cpp's spelling.
    json_schema: JsonField | None = None

    stream_options: StreamOptions | None = None
    n: Int32 | None = None
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    n_predict: MaxTokens | None = None
    prompt_logprobs: Int32 | None = None

    def param_names(self) -> dict[str, str]:
        return super().param_names() | {
            "structured_output": next(iter(self._requested_structured_outputs()), "response_format"),
            "max_tokens": self._max_tokens_param,
        }

    def to_sampling_params(self, **route_values: Any) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "they are not available with stream")
        values = {"n": self.n, "max_tokens": self.token_limit, "prompt_logprobs": self.prompt_logprobs}
        return super().to_sampling_params(**(values | route_values))

    @property
    def token_limit(self) -> int | None:
        """The limit on the answer's tokens, under whichever name the request gives it."""
        limit: int | None = getattr(self, self._max_tokens_param)
        return limit

    @property
    def _max_tokens_param(self) -> str:
        names = ("n_predict", "max_completion_tokens")
        return next((name for name in names if getattr(self, name) is not None), "max_tokens")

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
            "json_schema": _schema_constraint(self.json_schema),
            "guided_regex": _regex_constraint(self.guided_regex),
            "guided_choice": _choice_constraint(self.guided_choice),
        }
        return {param: constraint for param, constraint in constraints.items() if constraint is not None}


def _response_format_constraint(response_format: ResponseFormat | None) -> StructuredOutput | None:
    if response_format is None:
        return None
    named_schema = response_format.json_schema
    if response_format.bare_schema is not None:
        if named_schema or response_format.type == "text":
            raise invalid(
                "response_format.schema", "it needs a JSON type, and takes the place of json_schema"
            )
        return _schema_constraint(response_format.bare_schema or {"type": "object"})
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
