"""Large buffers: zeroed, untouched until used, and on huge pages where the system offers them."""

import contextlib
import mmap

import torch
from torch import Tensor

from triptych.core.sizes import MIB

_HUGE_PAGE = 2 * MIB


def reserve(size: int) -> Tensor:
    """`size` bytes, aligned to a huge page."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= _HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]


class Arena:
    """Hands out neighbouring pieces, so that small weights share huge pages too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if size > len(self._free):
            self._free = reserve(max(size, 64 * MIB))
        piece, self._free = self._free[:size], self._free[-(-size // 64) * 64 :]
        return piece.view(dtype)
