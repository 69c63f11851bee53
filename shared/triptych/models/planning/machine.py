"""The memory and the GPUs that a plan is made for: this machine's, or those that `triptych check` is told."""

from dataclasses import dataclass

from triptych.core.machine import usable_memory
from triptych.core.sizes import MIB, parse_size
from triptych.kernels.cuda.devices import Device, find_devices

_GPU_MIB = {
    "A10": 23028,
    "A10G": 23028,
    "A100-40GB": 40960,
    "A100-80GB": 81920,
    "H100": 81559,
    "H200": 143771,
    "L4": 23034,
    "L40S": 46068,
    "RTX3090": 24576,
    "RTX4090": 24564,
}
"""The memory of common cards, as nvidia-smi reports it."""
_NUM_ASSUMED_GPUS = 64
"""Enough for any `--tensor-parallel-size`."""


@dataclass(frozen=True)
class Machine:
    """A machine that is like this one, except in the fields that are set."""

    memory_bytes: int | None = None
    gpu: Device | None = None

    def available_bytes(self) -> int:
        return self.memory_bytes or usable_memory()

    def find_devices(self) -> tuple[list[Device], str]:
        """Returns the usable GPUs and an empty string, or no GPUs and the reason why there are none."""
        return ([self.gpu] * _NUM_ASSUMED_GPUS, "") if self.gpu else find_devices()


THIS_MACHINE = Machine()


def parse_gpu(text: str) -> Device:
    """Parses a card's name or the size of its memory."""
    name = text.upper().replace(" ", "")
    if name in _GPU_MIB:
        return Device(name, _GPU_MIB[name] * MIB, _GPU_MIB[name] * MIB)
    try:
        num_bytes = parse_size(text)
    except ValueError:
        raise ValueError(f"give a size such as 24GiB, or one of {', '.join(_GPU_MIB)}") from None
    return Device("GPU", num_bytes, num_bytes)
