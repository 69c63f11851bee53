"""What a model family gives each service.

A family's package has `describe(checkpoint) -> Family`, which imports neither torch nor transformers. Its
parts are named, and imported by the one service that builds them.
"""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.core.prompt import Modality
from triptych.core.settings import Settings
from triptych.models.text_config import TextConfig

if TYPE_CHECKING:
    from triptych.checkpoints.weights import WeightReader
    from triptych.kernels.interface import Kernels
    from triptych.models.layers.language_model import LanguageModel
    from triptych.models.layers.loader import Loader
    from triptych.models.layers.tensor_parallel import TensorParallelGroup
    from triptych.models.towers.interface import StreamingTower, Tower


@dataclass(frozen=True)
class TokenizerOverrides:
    """What a family's authors do in their own code, which its checkpoints do not say."""

    stop_strings: tuple[str, ...] = ()
    task_tokens: tuple[str, ...] = ()
    """Special tokens that users may type, and that answers show."""
    special_tokens: tuple[str, ...] = ()
    """Made so, if the tokenizer lacks them."""
    chat_template: str | None = None
    uses_tokenizer_as_saved: bool = False
    """Its class is the authors' own, or one that transformers would rebuild in another way."""


@dataclass(frozen=True)
class Family:
    checkpoint: Checkpoint
    text: TextConfig
    language_model: str = "triptych.models.layers.llama:load"
    """Like `tower` and `preprocessor`, the `module:name` of what builds the part."""
    media: Modality | None = None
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
    tokenizer_overrides: TokenizerOverrides = TokenizerOverrides()
    to_fp8: bool = False
    has_fp8_cache: bool = False

    @property
    def modalities(self) -> tuple[Modality, ...]:
        return (self.media,) if self.media else ()

    @property
    def vocab_size(self) -> int:
        return int(self.text.vocab_size)

    @property
    def context_length(self) -> int:
        return int(self.text.context_length)

    @property
    def fingerprint(self) -> str:
        """Equal for stages that hold the same weights."""
        return self.checkpoint.fingerprint + ("+fp8" if self.to_fp8 else "")

    def dtype(self, settings: Settings) -> str:
        """Of a stage's activations. Checkpoints that declare float32 were trained in bfloat16."""
        if settings.requested_dtype != "auto":
            return settings.requested_dtype
        if not settings.is_on_gpu:
            return "float32"
        config = (self.checkpoint.config.get("text_config") or {}) | self.checkpoint.config
        return "float16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bfloat16"

    def cache_spec(self, ranks: int = 1) -> KVCacheSpec:
        return self.text.cache_spec(ranks, self.has_fp8_cache)

    def load_language_model(
        self,
        kernels: Kernels,
        max_rows: int,
        ranks: TensorParallelGroup | None = None,
        reader: WeightReader | None = None,
    ) -> LanguageModel:
        root = replace(self._loader(kernels, reader, of_tower=False), small_batch=True)
        model: LanguageModel = pkgutil.resolve_name(self.language_model)(
            replace(root, ranks=ranks or root.ranks), self, max_rows
        )
        return model

    def load_tower(self, kernels: Kernels, max_rows: int, reader: WeightReader | None = None) -> Tower:
        tower: Tower = pkgutil.resolve_name(self.tower)(
            self._loader(kernels, reader, of_tower=True), self, max_rows
        )
        return tower

    def load_stream_tower(
        self, kernels: Kernels, max_rows: int, streams: int, reader: WeightReader | None = None
    ) -> StreamingTower:
        root = replace(self._loader(kernels, reader, of_tower=True), small_batch=True)
        tower: StreamingTower = pkgutil.resolve_name(self.tower)(root, self, max_rows, streams)
        return tower

    def load_processor(self, modality: Modality) -> Any:
        """An ImageProcessor, a WindowProcessor or a StreamProcessor."""
        return pkgutil.resolve_name(self.preprocessor)(self.checkpoint)

    def _loader(self, kernels: Kernels, reader: WeightReader | None, of_tower: bool) -> Loader:
        from triptych.checkpoints.weights import WeightReader
        from triptych.models.layers.loader import Loader

        tensors = self.checkpoint.tensors.items()
        size = sum(each.size for name, each in tensors if name.startswith(self.tower_prefixes) == of_tower)
        return Loader(
            reader or WeightReader(self.checkpoint, size), kernels, to_fp8=self.to_fp8, biased=self.biased
        )
