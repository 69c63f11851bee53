"""A language model's cache on one rank: the pool's memory, and each layer's place in it."""

from dataclasses import dataclass

from torch import Tensor

from triptych.kernels.interface import Kernels, LayerKVCache
from triptych.models.kv_cache_layout import KVCacheLayout
from triptych.models.layers.forward_batch import CacheLocation


@dataclass(frozen=True)
class KVCache:
    """The blocks of the pool, and the attention layers' views of them."""

    blocks: Tensor
    """[num_blocks, block_bytes] uint8."""
    layers: list[LayerKVCache]
    """The layers of the first group, then those of the second, and so on."""


def block_bytes(kernels: Kernels, layout: KVCacheLayout) -> int:
    """Returns the size of a block that any of the groups can use."""
    return max(kernels.block_bytes(spec) for spec in layout.specs)


def allocate_kv_cache(kernels: Kernels, layout: KVCacheLayout, num_blocks: int) -> KVCache:
    """Reserves the pool, without touching its memory pages."""
    blocks = kernels.allocate_blocks(num_blocks, block_bytes(kernels, layout))
    layers = [layer for spec in layout.specs for layer in kernels.view_kv_cache(spec, blocks)]
    return KVCache(blocks, layers)


def cache_locations(layout: KVCacheLayout, *, cross_attention: bool = False) -> dict[int, CacheLocation]:
    """Returns, by layer index, the place of each self-attention or cross-attention that writes a cache."""
    locations = {}
    first_layer = 0
    for group_index, group in enumerate(layout.groups):
        if group.holds_decoder_tokens != cross_attention:
            for index_in_block, layer_index in enumerate(group.layer_indices):
                locations[layer_index] = CacheLocation(group_index, first_layer + index_in_block)
        first_layer += len(group.layer_indices)
    return locations
