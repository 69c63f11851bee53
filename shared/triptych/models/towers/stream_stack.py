"""The middle of a tower that hears streams: each row sees a window of its own stream's past."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.interface import AttentionMetadata, Kernels, Norm
from triptych.kernels.transfer import CpuGpuBuffer
from triptych.models.layers.rotary import cos_sin_table, inverse_frequencies
from triptych.models.llama import rope_parameters
from triptych.models.towers.legacy import Layer, Placement, Shape, Stack, Workspace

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
        self._frequencies = inverse_frequencies(rope_parameters(config), shape.head_size)
        # It holds the angles of one batch's rows.
        self._rotary = torch.empty(max_rows, shape.head_size, dtype=kernels.dtype, device=kernels.device)
        self._stack = Stack(kernels, layers, Workspace(max_rows, kernels.allocate_activations), self._rotary)
        self.hidden = kernels.allocate_activations(max_rows, shape.hidden)
        self._ring = cdiv(self._window + max_rows, kernels.block_size) + 1
        spec = KVCacheSpec(len(layers), shape.kv_heads, shape.head_size)
        self._caches = kernels.allocate_kv_cache(spec, streams * self._ring)
        self._columns = CpuGpuBuffer(kernels.device, 3, max_rows)
        self._tables = CpuGpuBuffer(kernels.device, streams, self._ring)
        self._passes = functools.lru_cache(_CAPTURED_SHAPES)(self._capture)

    def run(self, runs: Sequence[tuple[int, range]]) -> None:
        """Passes the first rows of `hidden` through. Each run is a stream's slot and its rows' positions."""
        size, row, (slots, sequences, lengths) = self._kernels.block_size, 0, self._columns.np
        for slot, span in runs:
            positions, rows = np.arange(span.start, span.stop), slice(row, row + len(span))
            passed = max(span.start + 1 - self._window, 0) // size
            self._tables.np[slot] = slot * self._ring + (passed + np.arange(self._ring)) % self._ring
            slots[rows] = slot * self._ring * size + positions % (self._ring * size)
            sequences[rows], lengths[rows] = slot, positions + 1 - passed * size
            self._rotary[rows].copy_(cos_sin_table(self._frequencies, torch.from_numpy(positions)))
            row = rows.stop
        self._columns.copy_to_gpu()
        self._tables.copy_to_gpu()
        self._passes(row)()

    def _capture(self, rows: int) -> Callable[[], None]:
        hidden, (slots, sequences, lengths) = self.hidden[:rows], self._columns.gpu[:, :rows]
        attn_metadata = AttentionMetadata(sequences, lengths, self._tables.gpu, self._window)
        place = Placement(torch.arange(rows, device=hidden.device), slots, attn_metadata)

        def launch() -> None:
            self._stack.run(hidden, place, self._caches)
            self._kernels.norm(hidden, self._final_norm, hidden)

        return self._kernels.capture(launch)
