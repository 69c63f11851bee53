"""What the encoder needs of a tower."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Tower(Protocol):
    """Turns preprocessed media into embeddings. An input is a stack of tiles, which are independent."""

    tile_shape: tuple[int, ...]
    largest_shape: tuple[int, ...]
    """If it is another, a tile may have any size from `tile_shape` up, and a batch is one tile."""
    max_tiles: int

    def encode(self, tiles: Tensor) -> Tensor:
        """[tiles, *tile_shape] of any floating type -> [tiles, rows, width] of the tower's."""


@dataclass(eq=False)
class TowerStreamState:
    """What a tower remembers of a stream."""

    slot: int
    """Its place in the tower's cache."""
    rows: int = 0
    tails: tuple[Tensor, ...] = ()


class StreamingTower(Protocol):
    """A tower whose tiles follow on from one another."""

    tile_shape: tuple[int, ...]
    largest_shape: tuple[int, ...]
    max_tiles: int

    def encode(self, tiles: Tensor, streams: Sequence[TowerStreamState]) -> Tensor:
        """Takes each tile's stream too. A stream's tiles are adjacent. A failure moves no stream on."""
