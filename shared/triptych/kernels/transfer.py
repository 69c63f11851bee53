"""Host-to-device copies that do not wait for the GPU. When the device is the CPU, nothing is copied."""

import torch
from torch import Tensor


def to_device(host: Tensor, device: torch.device) -> Tensor:
    """Returns a CPU tensor on `device`, copying it asynchronously through pinned memory."""
    if device.type == "cpu":
        return host
    return _pinned(host).to(device, non_blocking=True)


def check_device_health() -> None:
    """Raises if the GPU has had an error that it cannot recover from. Running out of memory is not one."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class CpuGpuBuffer:
    """An int64 array that the host writes through `np` and kernels read through `gpu`.

    The address of `gpu` never changes, so captured forward passes can read it. When the device is the CPU,
    `np` and `gpu` are the same memory.
    """

    def __init__(self, device: torch.device, *shape: int) -> None:
        self._cpu = torch.zeros(shape, dtype=torch.int64, device="cpu")
        self._needs_copy = device.type != "cpu"
        self.np = self._cpu.numpy()
        self.gpu = self._cpu.to(device)

    def copy_to_gpu(self, count: int | None = None) -> None:
        """Starts copying the first `count` entries along the first axis, or all of them, to the device."""
        if self._needs_copy:
            self.gpu[:count].copy_(_pinned(self._cpu[:count]), non_blocking=True)


def _pinned(host: Tensor) -> Tensor:
    # torch keeps a pool of pinned buffers, and reuses none while a copy from it is under way.
    return host.contiguous().pin_memory()
