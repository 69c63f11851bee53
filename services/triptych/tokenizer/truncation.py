"""Applies `truncate_prompt_tokens`, which keeps the end of a prompt."""

from dataclasses import replace

from triptych.core.errors import invalid
from triptych.core.prompt import Prompt
from triptych.models.processing import MediaItem
from triptych.v1.inference_pb2 import SamplingParams

_PARAM = "truncate_prompt_tokens"


def check_truncation(num_tokens: int) -> None:
    """Refuses a value of `truncate_prompt_tokens` that is out of range."""
    if num_tokens < 1 and num_tokens != -1:
        raise invalid(_PARAM, f"must be at least 1, or -1 to fit the context, not {num_tokens}")


def resolve_truncation(params: SamplingParams, context_length: int) -> int | None:
    """Returns the most prompt tokens that a request keeps, or None if it asks for no truncation."""
    if not params.HasField("truncate_prompt_tokens"):
        return None
    num_tokens = params.truncate_prompt_tokens
    check_truncation(num_tokens)
    if num_tokens == -1:
        # A `max_tokens` that fills the context is only a ceiling, and reserves nothing.
        num_reserved = params.max_tokens if 0 < params.max_tokens < context_length else 1
        return context_length - num_reserved
    return min(num_tokens, context_length - 1)


def truncate(
    prompt: Prompt, media: tuple[MediaItem, ...], max_tokens: int
) -> tuple[Prompt, tuple[MediaItem, ...]]:
    """Returns the prompt's last `max_tokens`, with their items. An item that would be cut is left out."""
    start = max(len(prompt.token_ids) - max_tokens, 0)
    num_dropped = 0
    for span in prompt.spans:
        # A video's later frames take their positions from its first.
        if span.start >= start and span.grid_time is None:
            break
        start = max(start, span.end)
        num_dropped += 1
    if start == len(prompt.token_ids):
        raise invalid(_PARAM, "it leaves only a part of the prompt's last attachment")
    spans = tuple(replace(span, start=span.start - start) for span in prompt.spans[num_dropped:])
    return replace(prompt, token_ids=prompt.token_ids[start:], spans=spans), media[num_dropped:]
