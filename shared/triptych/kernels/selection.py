"""Chooses the back end for a process."""

import torch

from triptych.core.machine import usable_cores
from triptych.core.settings import Settings
from triptych.kernels.interface import Kernels
from triptych.kernels.reference import ReferenceKernels


def load_kernels(settings: Settings, ranks: int = 1) -> Kernels:
    threads = max((settings.threads or usable_cores()) // ranks, 1)
    if not settings.uses_tuned_kernels:
        torch.set_num_threads(threads)
        return ReferenceKernels(getattr(torch, settings.compute_dtype))

    # Imported here because the import compiles the kernels, or loads them from the cache.
    from triptych.kernels.cpu.backend import CpuKernels

    # torch is left only small copies, and its idle threads would spin against ours.
    torch.set_num_threads(1)
    return CpuKernels(threads)
