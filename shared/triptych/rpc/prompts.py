"""A prompt and its sampling parameters on the wire to the decoder."""

from typing import Any

from triptych.core.errors import invalid
from triptych.core.prompt import Alignment, MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams, TimestampRule, TokenRule
from triptych.internal.v1 import decoder_pb2


def to_start(prompt: Prompt, sampling: SamplingParams) -> decoder_pb2.Start:
    # The messages' fields have the dataclasses' names, and the enums their values.
    spans: list[Any] = [vars(span) | {"use": span.use.value} for span in prompt.spans]
    fields: dict[str, Any] = vars(sampling) | {"rules": [vars(rule) for rule in sampling.rules]}
    fields["timestamps"] = sampling.timestamps and vars(sampling.timestamps)
    return decoder_pb2.Start(
        token_ids=prompt.token_ids,
        resumed_token_ids=prompt.resumed_token_ids,
        spans=spans,
        cache_salt=prompt.cache_salt,
        sampling=decoder_pb2.Sampling(**fields),
        alignment=decoder_pb2.Alignment(**vars(prompt.alignment)) if prompt.alignment else None,
    )


def from_start(start: decoder_pb2.Start) -> tuple[Prompt, SamplingParams]:
    try:
        spans = tuple(
            MediaSpan(
                each.key,
                each.start,
                each.length,
                SpanUse(each.use),
                each.is_embed,
                each.grid_width,
                each.is_bidirectional,
            )
            for each in start.spans
        )
    except ValueError:
        raise invalid("spans", "each needs a known use") from None
    sampling = start.sampling
    fields = _fields(sampling)
    fields |= {
        "stop_token_ids": frozenset(sampling.stop_token_ids),
        "logit_bias": dict(sampling.logit_bias),
        "rules": tuple(
            TokenRule(each.start, each.end, tuple(each.token_ids), each.pick_best) for each in sampling.rules
        ),
    }
    if sampling.HasField("timestamps"):
        fields["timestamps"] = TimestampRule(**_fields(sampling.timestamps))
    alignment = Alignment(**_fields(start.alignment)) if start.HasField("alignment") else None
    return Prompt(
        tuple(start.token_ids), spans, start.cache_salt, alignment, tuple(start.resumed_token_ids)
    ), SamplingParams(**fields)


def _fields(message: Any) -> dict[str, Any]:
    """Leaves out the optional ones that are not set."""
    return {
        field.name: getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }
