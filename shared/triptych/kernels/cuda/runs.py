"""A batch's rows as runs, one for each sequence. It is worked out on the device, so nothing waits."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import AttentionMetadata


@dataclass(frozen=True)
class Runs(AttentionMetadata):
    """For one pass. The host does not know how many runs there are, so the last may be empty."""

    @cached_property
    def counts(self) -> Tensor:
        sequences = self.seq_indices
        run_of_row = functional.pad((sequences[1:] != sequences[:-1]).cumsum(0), (1, 0))
        most = min(len(sequences), len(self.block_tables))
        return sequences.new_zeros(most).scatter_add_(0, run_of_row, torch.ones_like(sequences))

    @cached_property
    def by_run(self) -> tuple[Tensor, Tensor, Tensor]:
        """In int32: where each run's rows start, the same for its positions, and its block table."""
        last = self.counts.cumsum(0) - 1
        positions = self.kv_lens[last] * (self.counts > 0)
        rows, keys = (functional.pad(each.cumsum(0), (1, 0)).int() for each in (self.counts, positions))
        return rows, keys, self.block_tables[self.seq_indices[last]].int()

    @cached_property
    def by_row(self) -> tuple[Tensor, Tensor]:
        """In int32: each row's length, and its block table."""
        return self.kv_lens.int(), self.block_tables[self.seq_indices].int()
