"""A model's KV cache in plain integers: the shape of a block, and the groups of layers that hold blocks.

Layers with the same cache needs form a group, and a request has one block table for each group. All groups
take their blocks from one pool, as in vLLM's hybrid KV cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

KV_CACHE_DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "fp8": 1, "int16": 2, "int8": 1}
"""Bytes per element, for each type that a `KVCacheSpec` may name."""


def cdiv(dividend: int, divisor: int) -> int:
    """Divides and rounds up."""
    return -(-dividend // divisor)


@dataclass(frozen=True)
class KVCacheSpec:
    """What a block stores for each of its tokens: a key and a value for each layer and KV head."""

    num_layers: int
    num_kv_heads: int
    head_size: int
    latent_size: int = 0
    """With MLA no values are stored: the first `latent_size` elements of a key are its value. Else 0."""
    dtype: str = "auto"
    """The type of the elements: "auto" for the back end's own, or a key of `KV_CACHE_DTYPE_BYTES`.

    Only the tuned CPU kernels have them all, and other back ends take any but "fp8" as "auto". "int16" and
    "int8" have a scale for each key and value, and serve only attention to whole sequences.
    """

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "fp8"

    @property
    def values_per_token(self) -> int:
        """The number of elements that a block stores for one token."""
        num_tensors = 1 if self.latent_size else 2
        return self.num_layers * self.num_kv_heads * self.head_size * num_tensors


@dataclass(frozen=True)
class KVCacheGroup:
    """Layers that share a block table. This base class is full attention, over every earlier token."""

    layer_indices: tuple[int, ...]
    """The model's layers in this group. A block has a slice for each: `layer_indices[n]` uses slice n."""

    holds_decoder_tokens: ClassVar[bool] = True
    """Whether the blocks have a slot for each of the request's own tokens, and are cached one by one."""

    def max_tokens_held(self, num_tokens: int, max_step_tokens: int) -> int:
        """The most tokens that the group stores at once for a request of `num_tokens`."""
        return num_tokens

    def num_blocks_needed(self, num_tokens: int, block_size: int, max_step_tokens: int) -> int:
        """The most blocks that the group holds at once for a request of `num_tokens`."""
        return cdiv(num_tokens, block_size)

    def num_evictable_blocks(self, num_computed_tokens: int, block_size: int) -> int:
        """The number of leading blocks that no token from `num_computed_tokens` on attends to."""
        return 0

    def longest_cache_hit(self, is_cached: Sequence[bool], block_size: int) -> int:
        """The longest prefix, in blocks, from which the group can resume, given which blocks are cached."""
        return is_cached.index(False) if False in is_cached else len(is_cached)


@dataclass(frozen=True)
class SlidingWindowGroup(KVCacheGroup):
    """Layers in which a token attends to the last `sliding_window` positions, its own included."""

    sliding_window: int

    def max_tokens_held(self, num_tokens: int, max_step_tokens: int) -> int:
        return min(num_tokens, self.sliding_window + max_step_tokens)

    def num_blocks_needed(self, num_tokens: int, block_size: int, max_step_tokens: int) -> int:
        # One block more, since the window need not start at a block's edge.
        window_blocks = cdiv(self.sliding_window + max_step_tokens, block_size) + 1
        return min(cdiv(num_tokens, block_size), window_blocks)

    def num_evictable_blocks(self, num_computed_tokens: int, block_size: int) -> int:
        window_start = max(num_computed_tokens + 1 - self.sliding_window, 0)
        return window_start // block_size

    def longest_cache_hit(self, is_cached: Sequence[bool], block_size: int) -> int:
        # Only the blocks inside the window at the end of the prefix are needed.
        longest_hit = 0
        first_of_cached_run = 0
        for num_blocks, cached in enumerate(is_cached, start=1):
            if not cached:
                first_of_cached_run = num_blocks
            elif first_of_cached_run <= self.num_evictable_blocks(num_blocks * block_size, block_size):
                longest_hit = num_blocks
        return longest_hit


@dataclass(frozen=True)
class CrossAttentionGroup(KVCacheGroup):
    """Layers that attend to an encoder's output. Their blocks are written once, when a request starts."""

    num_encoder_tokens: int

    holds_decoder_tokens: ClassVar[bool] = False

    def max_tokens_held(self, num_tokens: int, max_step_tokens: int) -> int:
        return self.num_encoder_tokens

    def num_blocks_needed(self, num_tokens: int, block_size: int, max_step_tokens: int) -> int:
        return cdiv(self.num_encoder_tokens, block_size)

    def longest_cache_hit(self, is_cached: Sequence[bool], block_size: int) -> int:
        # The blocks are written anew from the encoder's output, so any prefix will do.
        return len(is_cached)


@dataclass(frozen=True)
class RecurrentStateGroup(KVCacheGroup):
    """Recurrent layers, whose state has one size for any number of tokens and is updated in place."""

    num_blocks: int
    """The number of blocks over which one request's state is spread."""

    holds_decoder_tokens: ClassVar[bool] = False

    def max_tokens_held(self, num_tokens: int, max_step_tokens: int) -> int:
        return 0

    def num_blocks_needed(self, num_tokens: int, block_size: int, max_step_tokens: int) -> int:
        return self.num_blocks

    def longest_cache_hit(self, is_cached: Sequence[bool], block_size: int) -> int:
        # `is_cached` says whether the state after each block is saved. Only the last one is needed.
        return next((count for count in range(len(is_cached), 0, -1) if is_cached[count - 1]), 0)
