"""Large buffers that are zeroed, take no memory until used, and lie on huge pages where possible."""

import contextlib
import mmap
import threading

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import cdiv
from triptych.core.sizes import MIB

_HUGE_PAGE_BYTES = 2 * MIB
_MIN_REGION_BYTES = 64 * MIB
_MAX_REGION_BYTES = 512 * MIB
"""An arena's regions double up to this size, since each ends in a huge page that is only partly used."""
_ARENA_ALIGNMENT_BYTES = 64


def reserve(num_bytes: int) -> Tensor:
    """Maps `num_bytes` of zeroed memory, aligned to a huge page, and returns it as uint8."""
    mapping = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if num_bytes >= _HUGE_PAGE_BYTES:
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE_BYTES
    return memory[start : start + num_bytes]


def padded_stride(num_floats: int) -> int:
    """Returns a stride, in floats, for rows of `num_floats` that is an odd number of cache lines.

    Otherwise, at widths like 1024, a whole column would fall into one set of the CPU cache.
    """
    return (cdiv(num_floats, 16) | 1) * 16


class Arena:
    """A bump allocator, which puts tensors side by side so that small weights lie on huge pages too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._region_bytes = _MIN_REGION_BYTES

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Returns a flat tensor of `numel` zeros that starts at a cache line."""
        num_bytes = numel * dtype.itemsize
        if num_bytes > len(self._free):
            self._free = reserve(max(num_bytes, self._region_bytes))
            self._region_bytes = min(2 * self._region_bytes, _MAX_REGION_BYTES)
        allocated = self._free[:num_bytes]
        padded_bytes = cdiv(num_bytes, _ARENA_ALIGNMENT_BYTES) * _ARENA_ALIGNMENT_BYTES
        self._free = self._free[padded_bytes:]
        return allocated.view(dtype)


class GrowingBuffer(threading.local):
    """Float32 memory that each use overwrites. Every thread has its own, and old views stay valid."""

    def __init__(self) -> None:
        self._floats = torch.empty(0)

    def view(self, num_rows: int, num_columns: int) -> Tensor:
        """Returns a contiguous matrix at the start of the buffer, which at least doubles if it must grow."""
        numel = num_rows * num_columns
        if numel > len(self._floats):
            self._floats = reserve(4 * max(numel, 2 * len(self._floats))).view(torch.float32)
        return self._floats[:numel].view(num_rows, num_columns)
