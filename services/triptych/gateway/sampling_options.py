"""The model and sampling parameters that every generating route takes, under vLLM's and llama.cpp's names."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from triptych.gateway.protocol import FailFastList, Int32, Int64, OpenAIBaseModel, Text, TokenLimit
from triptych.v1.inference_pb2 import SamplingParams

_MAX_KEY_LENGTH = 100
_LLAMA_CPP_NAMES = {
    "repeat_penalty": "repetition_penalty",
    "thinking_budget_tokens": "thinking_token_budget",
    "reasoning_budget_tokens": "thinking_token_budget",
}
"""The field of `SamplingParams` that each of llama.cpp's spellings sets, unless the request sets it too."""


def _wrap_stop_string(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _check_key_lengths(logit_bias: Any) -> Any:
    """Refuses a key that is too long for a token id, since pydantic would copy all of it into its error."""
    if isinstance(logit_bias, dict) and any(len(str(key)) > _MAX_KEY_LENGTH for key in logit_bias):
        raise ValueError("its keys must be token ids")
    return logit_bias


class RepetitionDetection(OpenAIBaseModel):
    """Ends an answer that ends in `min_count` copies of a pattern of tokens whose size is in this range."""

    max_pattern_size: Int32 = 0
    min_pattern_size: Int32 = 0
    min_count: Int32 = 0


class SamplingOptions(OpenAIBaseModel):
    """The parameters that chat, completions, Responses and Messages have in common."""

    noop_values: ClassVar[dict[str, tuple[Any, ...]]] = {
        # vLLM's.
        "allowed_token_ids": (),
        "best_of": (1,),
        "chat_template": (),
        "documents": ([],),
        "ec_transfer_params": (),
        "guided_grammar": (),
        "kv_transfer_params": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "prompt_embeds": (),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (False, True),
        "structural_tag": (),
        "truncation_side": ("left",),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        # llama.cpp's.
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "grammar": ("",),
        "lora": ([],),
        "mirostat": (0,),
        "n_probs": (0,),
        "tfs_z": (1,),
        "top_n_sigma": (-1, 0),
        "typical_p": (1,),
        "xtc_probability": (0,),
    }

    model: Text | None = None
    stream: bool | None = None
    include_timings: bool | None = None
    cache_salt: Text | None = None
    repeat_penalty: float | None = None
    thinking_budget_tokens: Int32 | None = None
    reasoning_budget_tokens: Int32 | None = None

    # Each field below is copied to the field of the same name in `SamplingParams`.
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
    bad_words: FailFastList[Text] | None = None
    repetition_detection: RepetitionDetection | None = None
    thinking_token_budget: TokenLimit | None = None
    truncate_prompt_tokens: TokenLimit | None = None
    priority: Int64 | None = None

    def param_names(self) -> dict[str, str]:
        """Maps gRPC field names to the parameters that set them here, so errors name what the client sent."""
        return {
            field: name
            for name, field in _LLAMA_CPP_NAMES.items()
            if getattr(self, name) is not None and getattr(self, field) is None
        }

    def to_sampling_params(self, **route_values: Any) -> SamplingParams:
        """Builds the gRPC `SamplingParams`, with the fields that the route spells in its own way."""
        names = SamplingOptions.param_names(self)
        values = {
            field: getattr(self, names.get(field, field))
            for field in SamplingParams.DESCRIPTOR.fields_by_name
            if field in SamplingOptions.model_fields
        }
        if self.repetition_detection:
            values["repetition_detection"] = self.repetition_detection.model_dump()
        # To vLLM and to llama.cpp, this asks for a random seed.
        if self.seed == -1:
            del values["seed"]
        values |= {field: value for field, value in route_values.items() if value is not None}
        return SamplingParams(**values)
