"""Discovery of the machine's GPUs. It runs in a subprocess, so that the caller creates no CUDA context."""

import ctypes
import functools
import json
import subprocess
import sys
from dataclasses import dataclass

from triptych.core.sizes import MIB

CONTEXT_BYTES = 768 * MIB
"""The GPU memory allowed to each process for what torch cannot see: the CUDA context, kernels and NCCL."""
NO_DRIVER = "there is no NVIDIA driver (libcuda.so.1 is not on the library path)"
_MIN_COMPUTE_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Device:
    """A usable GPU, with its free and total memory in bytes."""

    name: str
    free_bytes: int
    total_bytes: int


@functools.cache
def find_devices() -> tuple[list[Device], str]:
    """Returns the usable GPUs and an empty string, or no GPUs and the reason why there are none."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [], NO_DRIVER
    result = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, text=True)
    if result.returncode:
        last_error_line = result.stderr.strip().rpartition("\n")[2]
        return [], last_error_line or f"the check for GPUs ended with the status {result.returncode}"
    devices = json.loads(result.stdout.splitlines()[-1])
    return [Device(name, free, total) for name, free, total in devices], ""


def _query_devices() -> list[tuple[str, int, int]]:
    """Returns the name, free bytes and total bytes of each usable GPU, or exits with the reason for none."""
    import torch

    if not torch.version.cuda:
        sys.exit("this torch was built without CUDA")
    try:
        # Unlike `is_available`, this raises the reason.
        torch.cuda.init()
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        sys.exit(f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, says: {reason}")
    if problem := _triton_problem():
        sys.exit(problem)
    devices = []
    for index in range(torch.cuda.device_count()):
        try:
            if torch.cuda.get_device_capability(index) < _MIN_COMPUTE_CAPABILITY:
                raise RuntimeError("it is older than Ampere")
            name = torch.cuda.get_device_name(index)
            free, total = torch.cuda.mem_get_info(index)
            devices.append((name, free, total))
        except RuntimeError as error:
            if not devices:
                sys.exit(f"the first GPU cannot be used: {str(error).splitlines()[0]}")
            # The GPUs before this one can still be used.
            break
    return devices


def _triton_problem() -> str:
    """Returns why Triton cannot build its launchers, which would otherwise show only after loading, or ""."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:
        reason = " ".join(str(error).split())
        return f"Triton cannot start (it needs a C compiler and Python's headers): {reason}"
    return ""


if __name__ == "__main__":
    print(json.dumps(_query_devices()))
