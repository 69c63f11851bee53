"""The part of a weight matrix that one tensor-parallel rank loads."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """The part of an [out_features, in_features] weight matrix that one tensor-parallel rank loads."""

    out_features: int
    """Number of rows in the whole matrix."""
    in_features: int
    """Number of columns in the whole matrix."""
    rows: slice
    columns: slice

    def align_groups(self, group_size: int) -> tuple[int, Tensor]:
        """Splits quantization groups, if need be, so that one starts at the shard's first column.

        Returns the new group size, and the first column of each of the shard's groups, int64 [num_groups].
        """
        aligned_size = math.gcd(group_size, self.columns.start)
        return aligned_size, torch.arange(self.columns.start, self.columns.stop, aligned_size)

    def placeholder(self) -> Tensor:
        """Returns zeros of the shard's shape that take no memory, for a dry run."""
        return torch.zeros(()).expand(self.out_features, self.in_features)[self.rows, self.columns]
