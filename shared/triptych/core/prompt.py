"""The prompt that a decoder continues: token ids, and the spans where media embeddings go."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal

Modality = Literal["image", "video", "audio"]
"""A kind of media that a model takes as input."""

WARM_UP_KEY_PREFIX = "warm-up:"
"""Starts the keys of a warm-up request's items, whose embeddings need only have the right shape."""


class SpanUse(Enum):
    """How the language model uses the embeddings of a media span."""

    REPLACE = 1
    """They replace the embeddings of the span's placeholder tokens, as for images."""
    CROSS_ATTEND = 2
    """They fill the cross-attention cache (Whisper). The span counts encoder positions, not the prompt's."""
    ADD = 3
    """They arrive with the audio and are added to every token's embedding, output included (Voxtral)."""


@dataclass(frozen=True)
class MediaSpan:
    """The positions of one media item in a prompt, like vLLM's `PlaceholderRange`.

    A span is fixed when the prompt is built. No later stage searches the token ids for media.
    """

    key: str
    """The item's cache key. Equal keys mean equal embeddings."""
    start: int
    length: int
    use: SpanUse = SpanUse.REPLACE
    is_embed: bytes = b""
    """A byte for each position: 1 takes a media embedding, 0 keeps the token's own. Empty means all 1."""
    grid_width: int = 0
    """For M-RoPE, the width in tokens of the 2-D grid that the positions form. 0 means no grid."""
    is_bidirectional: bool = False
    """Whether the span's tokens attend to each other in both directions, as Gemma 3's image tokens do."""
    grid_time: int | None = None
    """For M-RoPE, the time position of a video's later frame, whose grid lies over the previous span's."""

    @property
    def end(self) -> int:
        """The position after the span's last."""
        return self.start + self.length

    @property
    def num_embeds(self) -> int:
        """The number of media embeddings that the span takes."""
        return self.is_embed.count(1) if self.is_embed else self.length


@dataclass(frozen=True)
class Alignment:
    """Asks for the encoder position to which each prompt token cross-attends, for word timestamps."""

    start: int
    """The first prompt position to align."""
    num_encoder_tokens: int
    """The number of leading encoder positions that hold audio rather than padding."""


@dataclass(frozen=True)
class Pooling:
    """Asks for the mean of the final hidden states from `start` on or, from a reranker, for logits."""

    start: int
    label_token_ids: tuple[int, ...] = ()
    """If set, the result is these tokens' logits."""


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt and its media spans."""

    token_ids: tuple[int, ...]
    spans: tuple[MediaSpan, ...] = ()
    cache_salt: str = ""
    """Prompts share cached blocks only if their salts are equal."""
    alignment: Alignment | None = None
    resumed_token_ids: tuple[int, ...] = ()
    """After a failover, the output tokens that the lost decoder had already returned."""
    num_resumed_prompt_logprobs: int = 0
    """After a failover, the number of prompt log-probabilities that it had already returned."""
    pooling: Pooling | None = None

    @property
    def is_streaming(self) -> bool:
        """Whether the prompt's only span is streaming audio, whose embeddings arrive in pieces uncached."""
        return bool(self.spans) and self.spans[0].use is SpanUse.ADD


@dataclass(frozen=True)
class TokenizedText:
    """A text for a text tower, or a query joined with a document."""

    token_ids: Sequence[int]
    second_segment_length: int = 0
    """The number of trailing tokens whose token type is 1."""
