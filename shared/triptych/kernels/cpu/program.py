"""A recorded run of kernels: one line of 64-bit words for each, [kind, tasks, operands...]."""

from typing import Any

import numpy as np

from triptych.kernels.cpu.attention import Attention, CacheWrite, run_attention, run_cache_write
from triptych.kernels.cpu.jit import Floats, Ints, at, kernel
from triptych.kernels.cpu.linear import Product, run_product
from triptych.kernels.cpu.rowwise import (
    Normalisation,
    Rotation,
    Selection,
    run_normalisation,
    run_rotation,
    run_selection,
)

Operation = Product | Attention | CacheWrite | Normalisation | Rotation | Selection
_KINDS = (Product, Attention, CacheWrite, Normalisation, Rotation, Selection)
_PRODUCT, _ATTENTION, _CACHE_WRITE, _NORMALISATION, _ROTATION, _SELECTION = range(len(_KINDS))

KIND, TASKS, OPERANDS = range(3)
LINE_WORDS = OPERANDS + max(len(kind._fields) for kind in _KINDS)


class Program:
    def __init__(self) -> None:
        self.scratch_floats = 0
        self._words: list[int] = []
        self._owners: list[Any] = []

    def append(self, operation: Operation, tasks: int, owners: Any, scratch_floats: int = 0) -> None:
        """`owners` keeps alive the memory that the operation points into."""
        if tasks:
            line = [_KINDS.index(type(operation)), tasks, *operation]
            self._words += line + [0] * (LINE_WORDS - len(line))
            self._owners.append(owners)
            self.scratch_floats = max(self.scratch_floats, scratch_floats)

    def seal(self) -> int:
        """Ends the program with a line of no tasks, and returns the address of its first line."""
        lines = np.array(self._words + [0] * LINE_WORDS, np.int64)
        self._owners.append(lines)
        self._words.clear()
        return lines.ctypes.data


@kernel
def run_task(line: Ints, task: int, scratch: Floats) -> None:
    kind, operands = line[KIND], at(line, OPERANDS)
    if kind == _PRODUCT:
        run_product(operands, task, scratch)
    elif kind == _ATTENTION:
        run_attention(operands, task, scratch)
    elif kind == _CACHE_WRITE:
        run_cache_write(operands, task)
    elif kind == _NORMALISATION:
        run_normalisation(operands, task)
    elif kind == _ROTATION:
        run_rotation(operands, task)
    elif kind == _SELECTION:
        run_selection(operands, task)
