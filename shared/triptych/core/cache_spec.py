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


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
