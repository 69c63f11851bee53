"""The buffers of a pass, and where its rows stand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.interface import AttentionMetadata, Kernels


@dataclass(frozen=True)
class Placement:
    """Where the rows of a batch stand in their sequences and in the cache."""

    positions: Tensor
    """Lines of the rotary table."""
    slots: Tensor
    attn_metadata: AttentionMetadata
    cross_attn_metadata: AttentionMetadata | None = None

    def prepared(self, kernels: Kernels) -> "Placement":
        cross = self.cross_attn_metadata and kernels.prepare_attention(self.cross_attn_metadata)
        return Placement(self.positions, self.slots, kernels.prepare_attention(self.attn_metadata), cross)


def place_windows(kernels: Kernels, lengths: Sequence[int]) -> Placement:
    """Runs of so many rows, in each of which every row sees all. They take the first blocks of a cache."""
    counts, width = torch.tensor(lengths), cdiv(max(lengths), kernels.block_size)
    rows, sequences = torch.arange(sum(lengths)), torch.arange(len(counts)).repeat_interleave(counts)
    slots = sequences * width * kernels.block_size + rows - (counts.cumsum(0) - counts)[sequences]
    tables = torch.arange(len(counts) * width).view(-1, width)
    rows, slots, sequences, seen, tables = (
        each.to(kernels.device) for each in (rows, slots, sequences, counts[sequences], tables)
    )
    return Placement(
        rows, slots, AttentionMetadata(sequences, seen, tables, is_causal=False, max_query_len=max(lengths))
    )


class Workspace:
    """A buffer is made at its first use and never moves, so a pass can be captured."""

    def __init__(self, max_rows: int, allocate: Callable[[int, int], Tensor]) -> None:
        self._max_rows, self._allocate = max_rows, allocate
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def take(self, name: str, rows: int, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self._allocate(self._max_rows, int(width))
        return self._buffers[name, width][:rows]
