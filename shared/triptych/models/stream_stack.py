"""The middle of a tower that hears streams: each row sees a window of its own stream's past."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from triptych.core.cache_spec import CacheSpec, blocks_for
from triptych.kernels.interface import Kernels, Norm, Visibility
from triptych.models.rotary import rotary_frequencies, rotary_rows
from triptych.models.stack import Layer, Shape, Stack
from triptych.models.text_config import rope_of
from triptych.models.workspace import Placement, Workspace

_CAPTURED_SHAPES = 64


class StreamStack:
    """A stream's keys and values go round a ring of blocks, so it may be of any length."""

    def __init__(
        self,
        kernels: Kernels,
        shape: Shape,
        layers: list[Layer],
        final_norm: Norm,
        config: dict[str, Any],
        max_rows: int,
        streams: int,
    ) -> None:
        self._kernels, self._final_norm, self._window = kernels, final_norm, int(config["sliding_window"])
        self._frequencies = rotary_frequencies(rope_of(config), shape.head_size)
        # It holds the angles of one batch's rows.
        self._rotary = torch.empty(max_rows, shape.head_size, dtype=kernels.dtype)
        self._stack = Stack(kernels, layers, Workspace(max_rows, kernels.allocate_rows), self._rotary)
        self.hidden = kernels.allocate_rows(max_rows, shape.hidden)
        self._ring = blocks_for(self._window + max_rows, kernels.block_size) + 1
        spec = CacheSpec(len(layers), shape.kv_heads, shape.head_size)
        self._caches = kernels.allocate_cache(spec, streams * self._ring)
        self._slots, self._sequences, self._lengths = torch.zeros(3, max_rows, dtype=torch.int64)
        self._tables = torch.zeros(streams, self._ring, dtype=torch.int64)
        self._passes = functools.lru_cache(_CAPTURED_SHAPES)(self._capture)

    def run(self, runs: Sequence[tuple[int, range]]) -> None:
        """Passes the first rows of `hidden` through. Each run is a stream's slot and its rows' positions."""
        size, row = self._kernels.block_size, 0
        for slot, span in runs:
            positions, rows = torch.arange(span.start, span.stop), slice(row, row + len(span))
            passed = max(span.start + 1 - self._window, 0) // size
            self._tables[slot] = slot * self._ring + (passed + torch.arange(self._ring)) % self._ring
            self._slots[rows] = slot * self._ring * size + positions % (self._ring * size)
            self._sequences[rows], self._lengths[rows] = slot, positions + 1 - passed * size
            self._rotary[rows] = rotary_rows(self._frequencies, positions)
            row = rows.stop
        self._passes(row)()

    def _capture(self, rows: int) -> Callable[[], None]:
        hidden = self.hidden[:rows]
        visible = Visibility(self._sequences[:rows], self._lengths[:rows], self._tables, self._window)
        place = Placement(torch.arange(rows), self._slots[:rows], visible)

        def launch() -> None:
            self._stack.run(hidden, place, self._caches)
            self._kernels.norm(hidden, self._final_norm, hidden)

        return self._kernels.capture(launch)
