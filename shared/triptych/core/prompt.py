"""What the decoder is asked to continue: token ids, and where media goes among them."""

from dataclasses import dataclass
from enum import Enum


class SpanUse(Enum):
    REPLACE = 1
    """The embeddings stand in for those of the span's tokens (images)."""
    CROSS_ATTEND = 2
    """The embeddings fill the cross-attention table, and the span's range counts in that table (Whisper)."""
    ADD = 3
    """They come as the audio does, and are added to those of the tokens, generated ones too (Voxtral)."""


@dataclass(frozen=True)
class MediaSpan:
    """The place of one picture or recording. It is fixed when the prompt is built, and never searched for."""

    key: str
    """Names the embeddings: equal keys mean equal embeddings."""
    start: int
    length: int
    use: SpanUse = SpanUse.REPLACE
    mask: bytes = b""
    """For each position, 1 if it takes an embedding and 0 if it keeps its token's. Empty means all 1."""
    columns: int = 0
    """Unless 0, the positions are the cells of a grid so wide (M-RoPE)."""

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def rows(self) -> int:
        """The number of embeddings that the span takes."""
        return self.mask.count(1) if self.mask else self.length


@dataclass(frozen=True)
class Alignment:
    """Asks where, in the first `rows` of the cross-attention table, each position from `first` looks."""

    first: int
    rows: int


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    spans: tuple[MediaSpan, ...] = ()
    cache_salt: str = ""
    """Prompts share cached blocks only if their salts are equal."""
    alignment: Alignment | None = None
    resumed: tuple[int, ...] = ()
    """The output that another decoder has given already."""

    @property
    def is_live(self) -> bool:
        """Its one span's embeddings come bit by bit, and no key names them."""
        return bool(self.spans) and self.spans[0].use is SpanUse.ADD
