"""The machine's GPUs, as seen by a process of its own, so that the caller holds no CUDA context."""

import ctypes
import functools
import json
import subprocess
import sys
from dataclasses import dataclass

from triptych.core.sizes import MIB

CONTEXT_BYTES = 768 * MIB
"""A process's allowance for what torch cannot see: the CUDA context, loaded kernels and NCCL."""
NO_DRIVER = "there is no NVIDIA driver"
_OLDEST = (8, 0)


@dataclass(frozen=True)
class Device:
    name: str
    free: int
    total: int


@functools.cache
def find_devices() -> tuple[list[Device], str]:
    """The usable ones or, if there are none, why."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [], NO_DRIVER
    survey = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, text=True)
    if survey.returncode:
        return [], survey.stderr.strip().rpartition("\n")[2]
    return [Device(*each) for each in json.loads(survey.stdout.splitlines()[-1])], ""


def _survey() -> list[tuple[str, int, int]]:
    import torch

    if not torch.version.cuda:
        sys.exit("this torch was built without CUDA")
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    cards = []
    for index in range(torch.cuda.device_count()):
        try:
            if torch.cuda.get_device_capability(index) < _OLDEST:
                raise RuntimeError("it is older than Ampere")
            cards.append((torch.cuda.get_device_name(index), *torch.cuda.mem_get_info(index)))
        except RuntimeError as error:
            # The cards before it are still of use.
            return cards or sys.exit(f"the first GPU cannot be used: {str(error).splitlines()[0]}")
    return cards


if __name__ == "__main__":
    print(json.dumps(_survey()))
