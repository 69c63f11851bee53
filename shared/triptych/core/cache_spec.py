"""A model's KV cache, described as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSpec:
    """What one token keeps in the cache: a key and a value for each layer and KV head."""

    layers: int
    kv_heads: int
    head_size: int
    cross_length: int = 0
    """Encoder positions that a request keeps in a second, write-once block table (Whisper)."""
    window: int = 0
    """A token sees only this many positions, itself included. 0 is no limit."""
    latent_size: int = 0
    """Unless 0, there are no values: so much of the start of each key serves as one (MLA)."""
    is_fp8: bool = False

    @property
    def token_values(self) -> int:
        return self.layers * self.kv_heads * self.head_size * (1 if self.latent_size else 2)


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
