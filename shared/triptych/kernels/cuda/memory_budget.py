"""The limit on a process's GPU memory. Only its own memory counts, since other processes come and go."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.kernels.cuda.devices import CONTEXT_BYTES


class GpuMemoryBudget:
    """Limits this process to a fraction of the current GPU's memory, and measures its peak use."""

    def __init__(self, gpu_memory_utilization: float) -> None:
        _, total_bytes = torch.cuda.mem_get_info()
        self.limit = max(int(gpu_memory_utilization * total_bytes) - CONTEXT_BYTES, 0)
        """The number of bytes that torch may reserve."""
        # Past the limit, an allocation fails in this process instead of in another on the same GPU.
        torch.cuda.set_per_process_memory_fraction(self.limit / total_bytes)

    @classmethod
    def from_settings(cls, settings: Settings) -> "GpuMemoryBudget | None":
        """Applies the budget that `settings` ask for and returns it, or returns None on a CPU."""
        if not settings.is_on_gpu:
            return None
        return cls(settings.gpu_memory_utilization or 1)

    def reset_peak(self) -> None:
        """Releases unused memory to the driver, and starts measuring a new peak."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    @property
    def peak(self) -> int:
        """The most bytes that torch has reserved since `reset_peak`."""
        return torch.cuda.max_memory_reserved()

    @property
    def headroom(self) -> int:
        """The bytes available beyond the peak, allowing for what other processes have taken meanwhile."""
        free_bytes, _ = torch.cuda.mem_get_info()
        obtainable_bytes = torch.cuda.memory_reserved() + free_bytes
        return min(self.limit, obtainable_bytes) - self.peak


@contextmanager
def reporting_out_of_memory(stage: str) -> Iterator[None]:
    """Converts a GPU out-of-memory error into a `StartupError` that names the stage and the remedy."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        first_two_sentences = ". ".join(str(error).split(". ")[:2])
        raise StartupError(
            f"the {stage} does not fit its share of the GPU ({first_two_sentences}); "
            "raise --gpu-memory-utilization"
        ) from None
