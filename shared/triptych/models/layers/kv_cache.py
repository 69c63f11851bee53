"""A language model's cache on one rank: the pool's memory, and each layer's place in it."""

from collections.abc import Sequence

import torch

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.interface import Kernels
from triptych.kernels.transfer import to_device
from triptych.models.kv_cache_layout import KVCacheLayout
from triptych.models.layers.forward_batch import CacheLocation


class KVCache:
    """The pool's blocks, and the layers' views of them."""

    def __init__(self, kernels: Kernels, layout: KVCacheLayout, num_blocks: int) -> None:
        """Reserves the pool, without touching its memory pages."""
        num_bytes = block_bytes(kernels, layout)
        blocks = kernels.allocate_blocks(num_blocks, num_bytes)
        self.layers = [layer for spec in layout.specs for layer in kernels.view_kv_cache(spec, blocks)]
        """The attention layers of the first group, then those of the second, and so on."""
        self.state_blocks = blocks.view(torch.float32)
        """[num_blocks, block_bytes // 4] The pool as recurrent layers see it."""
        # A GPU gathers a state here, since a launch for each of its blocks would take longer.
        num_staged = 0 if kernels.device.type == "cpu" else cdiv(layout.state_bytes, num_bytes)
        self._staging = self.state_blocks.new_empty(num_staged, self.state_blocks.shape[1])

    def copy_blocks(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copies up to one state's blocks to others, without waiting for a GPU."""
        blocks = self.state_blocks
        if blocks.device.type == "cpu":
            for source, destination in zip(sources, destinations, strict=True):
                blocks[destination].copy_(blocks[source])
            return
        block_ids = to_device(torch.tensor([sources, destinations]), blocks.device)
        staged = self._staging[: len(sources)]
        torch.index_select(blocks, 0, block_ids[0], out=staged)
        blocks.index_copy_(0, block_ids[1], staged)


def block_bytes(kernels: Kernels, layout: KVCacheLayout) -> int:
    """Returns the size of a block that any of the groups can use."""
    return max(kernels.block_bytes(spec) for spec in layout.specs)


def cache_locations(layout: KVCacheLayout, *, cross_attention: bool = False) -> dict[int, CacheLocation]:
    """Returns, by layer index, the place of each mixer, or else each cross-attention, that writes a cache."""
    locations = {}
    first_layer = 0
    for group_index, group in enumerate(layout.groups):
        if group.holds_decoder_tokens != cross_attention:
            for index_in_block, layer_index in enumerate(group.layer_indices):
                locations[layer_index] = CacheLocation(group_index, first_layer + index_in_block)
        first_layer += len(group.layer_indices)
    if not cross_attention:
        state_offset = 0
        for layer_index, state_size in layout.state_sizes.items():
            locations[layer_index] = CacheLocation(len(layout.groups), state_offset=state_offset)
            state_offset += state_size
    return locations
