"""A model's KV cache, described as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KVCacheSpec:
    """What one token keeps in the cache: a key and a value for each layer and KV head."""

    num_layers: int
    num_kv_heads: int
    head_size: int
    cross_length: int = 0
    """Encoder positions that a request keeps in a second, write-once block table (Whisper)."""
    window: int = 0
    """A token sees only this many positions, itself included. 0 is no limit."""
    latent_size: int = 0
    """Unless 0, there are no values: so much of the start of each key serves as one (MLA)."""
    is_fp8: bool = False

    @property
    def values_per_token(self) -> int:
        return self.num_layers * self.num_kv_heads * self.head_size * (1 if self.latent_size else 2)


def cdiv(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
