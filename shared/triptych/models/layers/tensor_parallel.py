"""One process's place among those that share a language model."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class TensorParallelGroup:
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return not self.rank

    def share(self, total: int, unit: int = 1) -> slice:
        """Of whole units. Where there are fewer of those than ranks, neighbours have the same."""
        units = int(total) // int(unit)
        first = self.rank * units // self.count
        return slice(first * int(unit), (first + max(units // self.count, 1)) * int(unit))

    def add_up(self, rows: Tensor) -> None:
        if rows.device.type != "cpu":
            distributed.all_reduce(rows)
            return
        # In the order of the ranks. A ring's order depends on a row's place in the batch.
        parts = list(torch.empty(self.count, *rows.shape, dtype=rows.dtype).unbind())
        distributed.all_gather(parts, rows.contiguous())
        rows.copy_(sum(parts[1:], parts[0]))
