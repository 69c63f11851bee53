"""The middle of a tower that takes pictures of any size. Its buffers last for one picture."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.core.cache_spec import CacheSpec, blocks_for
from triptych.kernels.interface import Kernels, Visibility
from triptych.models.stack import Layer, Shape, Stack
from triptych.models.workspace import Placement, Workspace


def run_freely(
    kernels: Kernels,
    shape: Shape,
    layers: list[Layer],
    hidden: Tensor,
    windows: Sequence[tuple[int, ...]] = (),
    rotary: Tensor | None = None,
) -> None:
    """For each layer, `windows` has the lengths of the runs of rows that see one another, if not all do."""
    rows, size = len(hidden), kernels.block_size
    windows = windows or [(rows,)] * len(layers)

    @functools.cache
    def placement(runs: tuple[int, ...]) -> Placement:
        lengths, width = torch.tensor(runs), blocks_for(max(runs), size)
        sequences = torch.arange(len(runs)).repeat_interleave(lengths)
        slots = sequences * width * size + torch.arange(rows) - (lengths.cumsum(0) - lengths)[sequences]
        tables = torch.arange(len(runs) * width).view(-1, width)
        return Placement(torch.arange(rows), slots, Visibility(sequences, lengths[sequences], tables))

    blocks = max(placement(runs).visible.block_tables.numel() for runs in windows)
    [cache] = kernels.allocate_cache(CacheSpec(1, int(shape.kv_heads), int(shape.head_size)), blocks)
    stack = Stack(kernels, layers, Workspace(rows, hidden.new_empty), rotary)
    for index, runs in enumerate(windows):
        stack.run_layer(index, hidden, placement(runs), cache)
