"""What a model family gives each service.

A family's package has `describe(checkpoint) -> Family`, which imports neither torch nor transformers. Its
parts are named, and imported by the one service that builds them.
"""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from triptych.checkpoints.checkpoint import Checkpoint

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image
    from torch import Tensor

    from triptych.kernels.interface import Kernels
    from triptych.models.language_model import LanguageModel


class Tower(Protocol):
    """Turns preprocessed media into embeddings. An input is a stack of tiles, which are independent."""

    tile_shape: tuple[int, ...]
    max_tiles: int

    def encode(self, tiles: Tensor) -> Tensor:
        """[tiles, *tile_shape] of any floating type -> [tiles, rows, width] of the tower's."""


@dataclass(eq=False)
class TowerStream:
    """What a tower remembers of a stream."""

    slot: int
    """Its place in the tower's cache."""
    rows: int = 0
    tails: tuple[Tensor, ...] = ()


class StreamTower(Protocol):
    """A tower whose tiles follow on from one another."""

    tile_shape: tuple[int, ...]
    max_tiles: int

    def encode(self, tiles: Tensor, streams: Sequence[TowerStream]) -> Tensor:
        """Takes each tile's stream too. A stream's tiles are adjacent. A failure moves no stream on."""


@dataclass(frozen=True)
class ImageLayout:
    text: str
    """Stands in the prompt where the template wrote the image token."""
    rows: int
    """The image tokens in `text`, and the embeddings that the tower will give."""


class ImagePreprocessor(Protocol):
    image_token: str
    settings: Mapping[str, Any]
    """With a picture's options, all that decides its pixels."""

    def options(self, overrides: Mapping[str, Any], low_detail: bool) -> Mapping[str, Any]:
        """Raises ValueError for an override that is not known to be safe."""

    def layout(self, width: int, height: int, options: Mapping[str, Any]) -> ImageLayout: ...

    def tiles(self, image: Image, options: Mapping[str, Any]) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class Family:
    checkpoint: Checkpoint
    vocab_size: int
    context_length: int
    language_model: str
    """Like `tower` and `preprocessor`, the `module:name` of what builds the part."""
    media: Literal["image", "audio"] | None = None
    tower: str = ""
    preprocessor: str = ""
    tower_prefixes: tuple[str, ...] = ()
    """The beginnings of the tower's tensor names."""
    stream_values: int = 0
    """If the tower hears streams, the values that it keeps for each."""

    def load_language_model(self, kernels: Kernels, max_rows: int) -> LanguageModel:
        model: LanguageModel = pkgutil.resolve_name(self.language_model)(self.checkpoint, kernels, max_rows)
        return model

    def load_tower(self, kernels: Kernels, max_rows: int) -> Tower:
        tower: Tower = pkgutil.resolve_name(self.tower)(self.checkpoint, kernels, max_rows)
        return tower

    def load_stream_tower(self, kernels: Kernels, max_rows: int, streams: int) -> StreamTower:
        tower: StreamTower = pkgutil.resolve_name(self.tower)(self.checkpoint, kernels, max_rows, streams)
        return tower

    def load_preprocessor(self) -> Any:
        """An ImagePreprocessor, a WindowPreprocessor or a StreamPreprocessor."""
        return pkgutil.resolve_name(self.preprocessor)(self.checkpoint)
