"""The cores and memory that this process may really use, a container's limits included."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _numbers(path: Path) -> list[int]:
    """The file's numbers, or none where it is absent or says that there is no limit."""
    try:
        numbers = [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number >= 0 for number in numbers) else []


def usable_cores(cgroup: Path = CGROUP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two threads on one core share its vector units, so the second adds only waiting.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    limit = _numbers(cgroup / "cpu.max") or (
        _numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(cgroup / "cpu/cpu.cfs_period_us")
    )
    if len(limit) == 2:
        # Rounded down: threads that outrun the quota are all frozen until the next period.
        cores = min(cores, math.floor(limit[0] / limit[1]))
    return max(cores, 1)


def usable_memory(cgroup: Path = CGROUP) -> int:
    limits = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available), *limits])
