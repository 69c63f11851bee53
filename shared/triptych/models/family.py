"""What a model family gives each service.

A family's package has `describe(checkpoint) -> Family`, which imports neither torch nor transformers. Its
parts are named, and imported by the one service that builds them.
"""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.cache_spec import CacheSpec
from triptych.core.settings import Settings
from triptych.models.text_config import TextConfig

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image
    from torch import Tensor

    from triptych.checkpoints.weights import Reader
    from triptych.kernels.interface import Kernels
    from triptych.models.layers.language_model import LanguageModel
    from triptych.models.layers.loader import Loader
    from triptych.models.layers.ranks import Ranks


class Tower(Protocol):
    """Turns preprocessed media into embeddings. An input is a stack of tiles, which are independent."""

    tile_shape: tuple[int, ...]
    largest_shape: tuple[int, ...]
    """If it is another, a tile may have any size from `tile_shape` up, and a batch is one tile."""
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
    largest_shape: tuple[int, ...]
    max_tiles: int

    def encode(self, tiles: Tensor, streams: Sequence[TowerStream]) -> Tensor:
        """Takes each tile's stream too. A stream's tiles are adjacent. A failure moves no stream on."""


@dataclass(frozen=True)
class ImageLayout:
    text: str
    """Stands in the prompt where the template wrote the image token."""
    rows: int
    """The image tokens in `text`, and the embeddings that the tower will give."""
    columns: int = 0
    """As in MediaSpan."""


class ImagePreprocessor(Protocol):
    image_token: str
    settings: Mapping[str, Any]
    """With a picture's options, all that decides its pixels."""

    def options(self, overrides: Mapping[str, Any], low_detail: bool, pictures: int) -> Mapping[str, Any]:
        """For one of so many pictures. Raises ValueError for an override not known to be safe."""

    def layout(self, width: int, height: int, options: Mapping[str, Any]) -> ImageLayout: ...

    def tiles(self, image: Image, options: Mapping[str, Any]) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class Speaking:
    """What a family's authors do in their own code, which its checkpoints do not say."""

    stops: tuple[str, ...] = ()
    task_tokens: tuple[str, ...] = ()
    """Special tokens that users may type, and that answers show."""
    special_tokens: tuple[str, ...] = ()
    """Made so, if the tokenizer lacks them."""
    template: str | None = None
    uses_tokenizer_as_saved: bool = False
    """Its class is the authors' own, or one that transformers would rebuild in another way."""


@dataclass(frozen=True)
class Family:
    checkpoint: Checkpoint
    text: TextConfig
    language_model: str = "triptych.models.layers.llama:load"
    """Like `tower` and `preprocessor`, the `module:name` of what builds the part."""
    media: Literal["image", "audio"] | None = None
    tower: str = ""
    preprocessor: str = ""
    tower_prefixes: tuple[str, ...] = ()
    """The beginnings of the tower's tensor names."""
    tower_width: int = 0
    picture_rows: int = 0
    """If the tower takes a picture whole, the most patches that it can have."""
    stream_values: int = 0
    """If the tower hears streams, the values that it keeps for each of a stream's last `stream_rows` rows."""
    stream_rows: int = 0
    biased: str = ""
    """A pattern for the linear layers that must have a bias. Any other may."""
    unused: str = ""
    """A pattern for tensors that checkpoints have and the model does not need."""
    speaking: Speaking = Speaking()
    to_fp8: bool = False
    has_fp8_cache: bool = False

    @property
    def vocab_size(self) -> int:
        return int(self.text.vocab_size)

    @property
    def context_length(self) -> int:
        return int(self.text.context_length)

    @property
    def identity(self) -> str:
        """Equal for stages that hold the same weights."""
        return self.checkpoint.identity + ("+fp8" if self.to_fp8 else "")

    def dtype(self, settings: Settings) -> str:
        """Of a stage's activations. Checkpoints that declare float32 were trained in bfloat16."""
        if settings.asked_dtype != "auto":
            return settings.asked_dtype
        if not settings.is_on_gpu:
            return "float32"
        config = (self.checkpoint.config.get("text_config") or {}) | self.checkpoint.config
        return "float16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bfloat16"

    def cache_spec(self, ranks: int = 1) -> CacheSpec:
        return self.text.cache_spec(ranks, self.has_fp8_cache)

    def load_language_model(
        self, kernels: Kernels, max_rows: int, ranks: Ranks | None = None, reader: Reader | None = None
    ) -> LanguageModel:
        root = replace(self._loader(kernels, reader, of_tower=False), few_rows=True)
        model: LanguageModel = pkgutil.resolve_name(self.language_model)(
            replace(root, ranks=ranks or root.ranks), self, max_rows
        )
        return model

    def load_tower(self, kernels: Kernels, max_rows: int, reader: Reader | None = None) -> Tower:
        tower: Tower = pkgutil.resolve_name(self.tower)(
            self._loader(kernels, reader, of_tower=True), self, max_rows
        )
        return tower

    def load_stream_tower(
        self, kernels: Kernels, max_rows: int, streams: int, reader: Reader | None = None
    ) -> StreamTower:
        root = replace(self._loader(kernels, reader, of_tower=True), few_rows=True)
        tower: StreamTower = pkgutil.resolve_name(self.tower)(root, self, max_rows, streams)
        return tower

    def load_preprocessor(self) -> Any:
        """An ImagePreprocessor, a WindowPreprocessor or a StreamPreprocessor."""
        return pkgutil.resolve_name(self.preprocessor)(self.checkpoint)

    def _loader(self, kernels: Kernels, reader: Reader | None, of_tower: bool) -> Loader:
        from triptych.checkpoints.weights import Reader
        from triptych.models.layers.loader import Loader

        tensors = self.checkpoint.tensors.items()
        size = sum(each.size for name, each in tensors if name.startswith(self.tower_prefixes) == of_tower)
        return Loader(
            reader or Reader(self.checkpoint, size), kernels, to_fp8=self.to_fp8, biased=self.biased
        )
