"""Holds a process to its share of a card. It counts only its own memory, since others may come and go."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.kernels.cuda.devices import CONTEXT_BYTES


class GpuMemoryBudget:
    def __init__(self, share: float) -> None:
        self._total = torch.cuda.mem_get_info()[1]
        self.limit = max(int(share * self._total) - CONTEXT_BYTES, 0)
        # Past it, an allocation fails here, instead of in a neighbour.
        torch.cuda.set_per_process_memory_fraction(self.limit / self._total)

    @classmethod
    def of(cls, settings: Settings) -> "GpuMemoryBudget | None":
        return cls(settings.gpu_memory_utilization or 1) if settings.is_on_gpu else None

    def reset_peak(self) -> None:
        """Hands back what is no longer used, and starts a new peak."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_reserved()

    @property
    def headroom(self) -> int:
        """Beyond the peak. A neighbour may have taken some of the share meanwhile."""
        within_reach = torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0]
        return min(self.limit, within_reach) - self.peak


@contextmanager
def reporting_out_of_memory(stage: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        attempt = ". ".join(str(error).split(". ")[:2])
        raise StartupError(
            f"the {stage} does not fit its share of the GPU ({attempt}); raise --gpu-memory-utilization"
        ) from None
