"""The middle of a tower that takes pictures of any size. Its buffers last for one picture."""

from collections.abc import Sequence

from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.interface import Kernels
from triptych.models.towers.legacy import Layer, Shape, Stack, Workspace, place_windows


def run_freely(
    kernels: Kernels,
    shape: Shape,
    layers: list[Layer],
    hidden: Tensor,
    windows: Sequence[tuple[int, ...]] = (),
    rotary: Tensor | None = None,
) -> None:
    """For each layer, `windows` has the lengths of the runs of rows that see one another, if not all do."""
    windows = windows or [(len(hidden),)] * len(layers)
    places = {runs: place_windows(kernels, runs).prepared(kernels) for runs in set(windows)}
    blocks = max(each.attn_metadata.block_tables.numel() for each in places.values())
    [cache] = kernels.allocate_kv_cache(KVCacheSpec(1, int(shape.kv_heads), int(shape.head_size)), blocks)
    stack = Stack(kernels, layers, Workspace(len(hidden), hidden.new_empty), rotary)
    for index, runs in enumerate(windows):
        stack.run_layer(index, hidden, places[runs], cache)
