"""What a prompt's media spans must satisfy, and the M-RoPE positions that they give its tokens."""

import torch
from torch import Tensor

from triptych.core.errors import invalid
from triptych.core.prompt import Prompt, SpanUse
from triptych.decoder.scheduling.output import ScheduledRequest
from triptych.models.specs import LanguageModelSpec


def mrope_positions(prompt: Prompt, chunk: ScheduledRequest) -> Tensor:
    """Returns the [3, num_tokens] time, height and width positions of a chunk's tokens.

    An image's tokens count rows and columns from the position at which it starts, and a video's later frames
    from that of its first. Text has one position on all three axes, and continues after the largest so far.
    """
    token_positions = torch.arange(chunk.start, chunk.end)
    # How far M-RoPE positions lag behind token positions, since an image takes only its longer side.
    lag = 0
    origin = 0
    overlapping = []
    first_lag = 0
    for span in prompt.spans:
        if not span.grid_width or span.start >= chunk.end:
            continue
        if span.grid_time is None:
            origin = span.start - lag
        extent = max(span.grid_width, span.length // span.grid_width, (span.grid_time or 0) + 1)
        lag = span.end - (origin + extent)
        if span.end <= chunk.start:
            first_lag = lag
        else:
            overlapping.append((span, origin, lag))

    positions = (token_positions - first_lag).repeat(3, 1)
    for span, origin, lag in overlapping:
        is_inside = (span.start <= token_positions) & (token_positions < span.end)
        cells = token_positions[is_inside] - span.start
        times = torch.full_like(cells, span.grid_time or 0)
        positions[:, is_inside] = origin + torch.stack(
            [times, cells // span.grid_width, cells % span.grid_width]
        )
        is_after = token_positions >= span.end
        positions[:, is_after] = token_positions[is_after] - lag
    return positions


def check_spans(prompt: Prompt, spec: LanguageModelSpec) -> None:
    """Raises InvalidRequest if the prompt's spans do not fit each other, its tokens or the model."""
    num_encoder_tokens = spec.num_encoder_tokens
    cross_lengths = [span.num_embeds for span in prompt.spans if span.use is SpanUse.CROSS_ATTEND]
    if cross_lengths != ([num_encoder_tokens] if num_encoder_tokens else []):
        problem = (
            f"the model cross-attends to {num_encoder_tokens} tokens, but the spans give {cross_lengths}"
        )
        raise invalid("spans", problem)
    if alignment := prompt.alignment:
        is_in_prompt = 0 <= alignment.start < len(prompt.token_ids)
        if not (is_in_prompt and 0 < alignment.num_encoder_tokens <= num_encoder_tokens):
            raise invalid("alignment", "it must lie within the prompt and the encoder output")

    previous_end = 0
    for span in prompt.spans:
        if span.is_embed and (len(span.is_embed) != span.length or max(span.is_embed) > 1):
            raise invalid("spans", "a mask needs a 0 or a 1 for each position")
        if span.grid_width < 0 or span.length % (span.grid_width or 1):
            raise invalid("spans", "a grid must have whole rows")
        max_bidirectional_tokens = spec.max_bidirectional_tokens if span.use is SpanUse.REPLACE else 0
        if span.is_bidirectional and span.length > max_bidirectional_tokens:
            raise invalid("spans", f"a bidirectional one may have at most {max_bidirectional_tokens} tokens")
        if span.use is SpanUse.REPLACE:
            if not previous_end <= span.start < span.end <= len(prompt.token_ids):
                raise invalid("spans", "they must lie within the prompt, in order and apart")
            previous_end = span.end
        elif len(prompt.spans) > 1 or span.start or span.is_embed or span.length < 1:
            raise invalid("spans", "one that is added or cross-attended to must be alone, and begin at 0")
