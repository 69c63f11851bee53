"""Converts a prompt and its sampling parameters to and from the decoder's `Start` message.

The messages' fields have the same names as the dataclasses', and the enums have the same values.
"""

from typing import Any

from triptych.core.errors import invalid
from triptych.core.prompt import Alignment, MediaSpan, Pooling, Prompt, SpanUse
from triptych.core.sampling import SamplingParams, ThinkingBudget, TimestampRule, TokenRule
from triptych.internal.v1 import decoder_pb2

API_VERSION = 2
"""The version of `Start` that this code knows. A decoder reports it, since it ignores newer fields."""


def min_api_version(prompt: Prompt, sampling: SamplingParams) -> int:
    """Returns the oldest version in which a decoder knows all the parameters that shape this output."""
    if prompt.pooling:
        return 2
    return int(bool(sampling.bad_words or sampling.thinking_budget) or sampling.prompt_logprobs is not None)


def to_start(prompt: Prompt, sampling: SamplingParams) -> decoder_pb2.Start:
    """Returns the first message of a decoder's stream."""
    spans: list[Any] = [vars(span) | {"use": _wire_use(span)} for span in prompt.spans]
    sampling_fields: dict[str, Any] = vars(sampling) | {
        "rules": [vars(rule) for rule in sampling.rules],
        "timestamps": vars(sampling.timestamps) if sampling.timestamps else None,
        "bad_words": [{"token_ids": word} for word in sampling.bad_words],
        "thinking_budget": vars(sampling.thinking_budget) if sampling.thinking_budget else None,
    }
    return decoder_pb2.Start(
        token_ids=prompt.token_ids,
        resumed_token_ids=prompt.resumed_token_ids,
        num_resumed_prompt_logprobs=prompt.num_resumed_prompt_logprobs,
        spans=spans,
        cache_salt=prompt.cache_salt,
        sampling=decoder_pb2.Sampling(**sampling_fields),
        alignment=decoder_pb2.Alignment(**vars(prompt.alignment)) if prompt.alignment else None,
        pooling=decoder_pb2.Pooling(**vars(prompt.pooling)) if prompt.pooling else None,
    )


def from_start(start: decoder_pb2.Start) -> tuple[Prompt, SamplingParams]:
    """Reads the first message of a decoder's stream. Raises InvalidRequest for a span of unknown use."""
    pooling = Pooling(start.pooling.start, tuple(start.pooling.label_token_ids))
    prompt = Prompt(
        pooling=pooling if start.HasField("pooling") else None,
        token_ids=tuple(start.token_ids),
        spans=tuple(_read_span(span) for span in start.spans),
        cache_salt=start.cache_salt,
        alignment=Alignment(**_fields(start.alignment)) if start.HasField("alignment") else None,
        resumed_token_ids=tuple(start.resumed_token_ids),
        num_resumed_prompt_logprobs=start.num_resumed_prompt_logprobs,
    )

    sampling = start.sampling
    rules = [
        TokenRule(rule.start, rule.end, tuple(rule.token_ids), rule.pick_best) for rule in sampling.rules
    ]
    sampling_fields: dict[str, Any] = _fields(sampling) | {
        "stop_token_ids": frozenset(sampling.stop_token_ids),
        "logit_bias": dict(sampling.logit_bias),
        "rules": tuple(rules),
        "bad_words": tuple(tuple(word.token_ids) for word in sampling.bad_words),
    }
    if sampling.HasField("timestamps"):
        sampling_fields["timestamps"] = TimestampRule(**_fields(sampling.timestamps))
    if sampling.HasField("thinking_budget"):
        sampling_fields["thinking_budget"] = ThinkingBudget(**_fields(sampling.thinking_budget))
    return prompt, SamplingParams(**sampling_fields)


def _wire_use(span: MediaSpan) -> int:
    return span.use.value if span.grid_time is None else decoder_pb2.SPAN_USE_REPLACE_LATER_FRAME


def _read_span(span: decoder_pb2.MediaSpan) -> MediaSpan:
    fields = _fields(span)
    is_later_frame = span.use == decoder_pb2.SPAN_USE_REPLACE_LATER_FRAME
    try:
        fields["use"] = SpanUse.REPLACE if is_later_frame else SpanUse(span.use)
    except ValueError:
        raise invalid("spans", "each needs a known use") from None
    return MediaSpan(**fields)


def _fields(message: Any) -> dict[str, Any]:
    """Returns a message's fields by name, without the optional ones that are not set."""
    return {
        field.name: getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }
