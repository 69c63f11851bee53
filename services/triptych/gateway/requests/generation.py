"""What chat and completion requests have in common."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from triptych.gateway.requests.parameters import Int32, Int64, Items, Parameters, Text
from triptych.gateway.requests.structured import Structured
from triptych.v1.inference_pb2 import GenerateRequest, SamplingParams


class StreamOptions(Parameters):
    without_effect = ("include_obfuscation",)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Structured):
    without_effect = (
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
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "bad_words": ([],),
        "best_of": (1,),
        "length_penalty": (1,),
        "priority": (0,),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (False, True),
        "use_beam_search": (False,),
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: Text | None = None

    max_completion_tokens: Int32 | None = None

    # These have the names of SamplingParams' fields.
    n: Int32 | None = None
    max_tokens: Int32 | None = None
    min_tokens: Int32 | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Int32, float] | None = None
    stop: Annotated[
        Items[Text] | None,
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | list[str] | None),
    ] = None
    stop_token_ids: Items[Int32] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    def field_names(self) -> dict[str, str]:
        """This request's names for the gRPC fields that an error may blame."""
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {"structured_output": self.structured_output()[0], "max_tokens": limit}

    def generate_request(self, logprobs: int | None, **prompt: Any) -> GenerateRequest:
        names = [name for name in SamplingParams.DESCRIPTOR.fields_by_name if name in Generation.model_fields]
        values: dict[str, Any] = {name: getattr(self, name) for name in names} | {"logprobs": logprobs}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        return GenerateRequest(
            model=self.model or "",
            cache_salt=self.cache_salt or "",
            structured_output=self.structured_output()[1],
            sampling=SamplingParams(**values),
            **prompt,
        )
