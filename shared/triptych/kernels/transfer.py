"""Moves a step's inputs to the device without waiting for it. On a CPU nothing moves."""

import torch
from torch import Tensor


def to_device(host: Tensor, device: torch.device) -> Tensor:
    return host if device.type == "cpu" else _pinned(host).to(device, non_blocking=True)


def check_device_health() -> None:
    """Raises after an error from which a GPU does not recover, unlike a lack of memory."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class CpuGpuBuffer:
    """Integers that the host writes and kernels read, at an address that never changes."""

    def __init__(self, device: torch.device, *shape: int) -> None:
        self._host, self._is_apart = torch.zeros(shape, dtype=torch.int64, device="cpu"), device.type != "cpu"
        self.np, self.gpu = self._host.numpy(), self._host.to(device)

    def copy_to_gpu(self, lines: int | None = None) -> None:
        if self._is_apart:
            self.gpu[:lines].copy_(_pinned(self._host[:lines]), non_blocking=True)


def _pinned(host: Tensor) -> Tensor:
    # torch keeps a pool of pinned buffers, and reuses none while a copy from it is under way.
    return host.contiguous().pin_memory()
