"""The choice of a back end for a process."""

import logging

import torch

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.core.machine import usable_cores
from triptych.core.settings import Settings
from triptych.kernels.interface import Kernels
from triptych.kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)


def load_kernels(settings: Settings, dtype: str, spec: KVCacheSpec | None = None, rank: int = 0) -> Kernels:
    """Creates the back end that `settings` ask for, and sets torch's thread count and CUDA device.

    `spec` is the KV cache of a language model, whose tensor-parallel ranks divide the cores among them.
    A tower passes None.
    """
    num_ranks = settings.tensor_parallel_size if spec else 1
    num_cores = settings.threads or usable_cores()
    num_threads = max(num_cores // num_ranks, 1)
    torch.set_num_threads(num_threads)
    if settings.is_on_gpu:
        from triptych.kernels.cuda.backend import CudaKernels

        torch.cuda.set_device(rank)
        return CudaKernels(getattr(torch, dtype), spec, enforce_eager=settings.enforce_eager)
    if not settings.uses_tuned_kernels:
        return ReferenceKernels(getattr(torch, dtype))

    logger.info("loading the CPU kernels")
    # Imported here because the import compiles the kernels, or loads them from the cache.
    from triptych.kernels.cpu.backend import CpuKernels

    # torch now does only small copies, and its idle threads would spin against the kernels' threads.
    torch.set_num_threads(1)
    return CpuKernels(num_threads, settings.requested_dtype)
