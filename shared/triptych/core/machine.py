"""The CPU cores and memory available to this process, taking a container's cgroup limits into account."""

import math
import os
import re
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP_ROOT) -> int:
    """Returns the number of physical cores that this process's affinity and CPU quota allow, at least 1."""
    num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two hyperthreads share one core's vector units, so the second adds only waiting.
    num_cores = min(num_cores, psutil.cpu_count(logical=False) or num_cores)

    cpu_limit = _read_limits(cgroup / "cpu.max")
    if not cpu_limit:
        # cgroup v1 keeps the quota and the period in two files.
        cpu_limit = _read_limits(cgroup / "cpu/cpu.cfs_quota_us")
        cpu_limit += _read_limits(cgroup / "cpu/cpu.cfs_period_us")
    if len(cpu_limit) == 2:
        quota, period = cpu_limit
        # Round down, because exceeding the quota throttles every thread until the next period.
        num_cores = min(num_cores, math.floor(quota / period))
    return max(num_cores, 1)


def usable_memory(cgroup: Path = _CGROUP_ROOT) -> int:
    """Returns the machine's available memory in bytes, or the cgroup's limit if that is lower."""
    available = int(psutil.virtual_memory().available)
    v2_limits = _read_limits(cgroup / "memory.max")
    v1_limits = _read_limits(cgroup / "memory/memory.limit_in_bytes")
    return min([available, *v2_limits, *v1_limits])


def processor_flags(cpuinfo: Path = Path("/proc/cpuinfo")) -> set[str]:
    """Returns the names of an x86 processor's instruction sets, such as "avx2". Any other has none."""
    match = re.search(r"^flags\s*:(.*)", cpuinfo.read_text(), re.MULTILINE)
    return set(match[1].split()) if match else set()


def _read_limits(path: Path) -> list[int]:
    """Reads the integers of a cgroup file. A missing file, or one that sets no limit, gives none."""
    try:
        numbers = [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number >= 0 for number in numbers) else []
