"""Chooses the back end for a process."""

import torch

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.core.machine import usable_cores
from triptych.core.settings import Settings
from triptych.kernels.interface import Kernels
from triptych.kernels.reference import ReferenceKernels


def load_kernels(settings: Settings, dtype: str, spec: KVCacheSpec | None = None, rank: int = 0) -> Kernels:
    """A language model gives the `spec` of its cache."""
    threads = max((settings.threads or usable_cores()) // (settings.tensor_parallel_size if spec else 1), 1)
    torch.set_num_threads(threads)
    if settings.is_on_gpu:
        from triptych.kernels.cuda.backend import CudaKernels

        torch.cuda.set_device(rank)
        return CudaKernels(getattr(torch, dtype), spec, graphs=not settings.enforce_eager)
    if not settings.uses_tuned_kernels:
        return ReferenceKernels(getattr(torch, dtype))

    # Imported here because the import compiles the kernels, or loads them from the cache.
    from triptych.kernels.cpu.backend import CpuKernels

    # torch is left only small copies, and its idle threads would spin against ours.
    torch.set_num_threads(1)
    return CpuKernels(threads)
