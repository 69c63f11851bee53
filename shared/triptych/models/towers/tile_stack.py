"""The middle of a tower: a stack in which every row sees all the rows of its own tile."""

import functools
from collections.abc import Callable

from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.interface import Kernels, Norm
from triptych.models.towers.legacy import Layer, Shape, Stack, Workspace, place_windows


class TileStack:
    def __init__(
        self,
        kernels: Kernels,
        shape: Shape,
        layers: list[Layer],
        final_norm: Norm,
        tile_rows: int,
        max_rows: int,
    ) -> None:
        self.max_tiles = max(max_rows // tile_rows, 1)
        self._kernels, self._final_norm, self._tile_rows = kernels, final_norm, tile_rows
        self._stack = Stack(
            kernels, layers, Workspace(self.max_tiles * tile_rows, kernels.allocate_activations)
        )
        self._hidden = kernels.allocate_activations(self.max_tiles * tile_rows, shape.hidden)
        blocks = self.max_tiles * cdiv(tile_rows, kernels.block_size)
        # No layer reads an earlier layer's keys, so one layer's blocks serve them all.
        spec = KVCacheSpec(1, shape.kv_heads, shape.head_size)
        self._caches = kernels.allocate_kv_cache(spec, blocks) * len(layers)
        self._passes = functools.cache(self._capture)

    def start_from(self, position_table: Tensor, tiles: int) -> Tensor:
        """The rows of `tiles` tiles, set to their position embeddings, for the caller to add its input to."""
        hidden = self._hidden[: tiles * self._tile_rows]
        hidden.unflatten(0, (tiles, -1)).copy_(position_table)
        return hidden

    def run(self, tiles: int) -> None:
        self._passes(tiles)()

    def _capture(self, tiles: int) -> Callable[[], None]:
        hidden = self._hidden[: tiles * self._tile_rows]
        place = place_windows(self._kernels, [self._tile_rows] * tiles)

        def launch() -> None:
            self._stack.run(hidden, place, self._caches)
            self._kernels.norm(hidden, self._final_norm, hidden)

        return self._kernels.capture(launch)
