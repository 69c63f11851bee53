"""A process's rank among those that split a language model, and the collective that joins their results."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from triptych.kernels.interface import Kernels


@dataclass(frozen=True)
class TensorParallelGroup:
    """This process's `rank` in a group of `size` processes."""

    rank: int = 0
    size: int = 1

    @property
    def is_first_rank(self) -> bool:
        return self.rank == 0

    def shard(self, total: int, unit: int = 1) -> slice:
        """This rank's slice of a dimension of `total` elements, in whole units such as heads.

        Where there are fewer units than ranks, neighbouring ranks get the same unit.
        """
        unit = int(unit)
        num_units = int(total) // unit
        first_unit = self.rank * num_units // self.size
        units_per_rank = max(num_units // self.size, 1)
        return slice(first_unit * unit, (first_unit + units_per_rank) * unit)

    def all_reduce(self, x: Tensor) -> None:
        """Replaces `x` with its sum over all ranks."""
        if x.device.type != "cpu":
            distributed.all_reduce(x)
            return
        # Summed in rank order. A ring's order depends on a token's place in the batch, and so would its bits.
        parts = list(torch.empty(self.size, *x.shape, dtype=x.dtype).unbind())
        distributed.all_gather(parts, x.contiguous())
        x.copy_(sum(parts[1:], parts[0]))

    def launch_all_reduce(self, kernels: Kernels, x: Tensor) -> None:
        """Runs `all_reduce` as a step of a forward pass that may be captured. A group of one skips it."""
        if self.size > 1:
            kernels.call_eagerly(lambda: self.all_reduce(x))
