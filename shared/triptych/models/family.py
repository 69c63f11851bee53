"""`Family`: all that the services need to know about one checkpoint's architecture.

A family's package has `describe(checkpoint) -> Family`, which imports neither torch nor transformers. It
names its processors and towers as `module:name`, so that only the service that builds one imports it.
The exception is `transformers_fallback`, which has to run a model's code to describe it.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.core.prompt import Modality
from triptych.core.settings import Settings
from triptych.models.kv_cache_layout import KVCacheDtypes, KVCacheLayout, make_kv_cache_layout
from triptych.models.pooling import PoolerSpec
from triptych.models.specs import LanguageModelSpec

if TYPE_CHECKING:
    from triptych.checkpoints.weights import WeightReader
    from triptych.kernels.interface import Kernels
    from triptych.models.layers.language_model import LanguageModel
    from triptych.models.layers.loader import WeightLoader
    from triptych.models.layers.tensor_parallel import TensorParallelGroup
    from triptych.models.towers.interface import StreamingTower, Tower


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """A media encoder with its projector: the class that implements it, its tensors and its size."""

    implementation: str
    """The tower's class, as `module:name`."""
    weight_prefixes: tuple[str, ...]
    """The prefixes of the tower's tensor names in the checkpoint."""
    hidden_size: int
    required_biases: str = ""
    """A regex for the linear layers that must have a bias in the checkpoint. Any other may have one."""
    max_sequence_length: int = 0
    """The most patches that are encoded as one sequence, where that may exceed the encoder's batch size."""
    max_output_tokens: int = 0
    """The most embeddings of one attachment, whatever a request asks for. 0 if only the context limits it."""
    num_mask_elements: int = 0
    """The size of the dense attention mask or bias that it makes for its longest sequence, if any."""


@dataclass(frozen=True, kw_only=True)
class VariableLengthTowerSpec(TowerSpec):
    """A tower whose sequences differ in length, so that each pass allocates its own activations."""

    max_requested_length: int
    """The most patches in one sequence if a request's `mm_processor_kwargs` replace the server's."""


@dataclass(frozen=True, kw_only=True)
class StreamingTowerSpec(TowerSpec):
    """A causal tower that encodes audio as it arrives, and keeps a KV cache for each stream."""

    kv_cache_spec: KVCacheSpec
    max_cached_tokens: int
    """The most tokens that one stream keeps in that cache."""


@dataclass(frozen=True)
class ModalitySpec:
    """How a model takes one modality. Two modalities may share a tower."""

    processor: str
    """The class that turns an attachment into prompt text and tower inputs, as `module:name`."""
    tower: TowerSpec


@dataclass(frozen=True)
class ResizableImageSpec(ModalitySpec):
    """How a model takes images, if `mm_processor_kwargs` can make them less work for its tower."""

    photo_costs: str
    """A function, as `module:name`, from the checkpoint to a list of `PhotoCost`s. The first is under the
    server's settings, and the others are under settings to suggest."""


@dataclass(frozen=True)
class TokenizerOverrides:
    """Tokenizer behaviour that a model's authors keep in their code instead of in the checkpoint."""

    eos_strings: tuple[str, ...] = ()
    """Strings that end a turn, for a model that writes its end marker in ordinary tokens."""
    eos_tokens: tuple[str, ...] = ()
    """Special tokens that end a turn, whether or not the generation config lists them."""
    task_tokens: tuple[str, ...] = ()
    """Special tokens that users may type and that answers show, such as grounding markers."""
    special_tokens: tuple[str, ...] = ()
    """Tokens to register as special if the tokenizer does not already."""
    chat_template: str | None = None
    """The chat template to use if the checkpoint has none."""
    uses_tokenizer_as_saved: bool = False
    """Whether to load tokenizer.json unchanged, because transformers lacks its class or would rebuild it."""
    adds_bos_to_chat: bool = False
    """Whether a chat prompt gets BOS if the tokenizer would add it, as transformers' processors have it."""


@dataclass(frozen=True)
class Family:
    """A checkpoint's architecture: its language model, and a processor and tower for each modality."""

    checkpoint: Checkpoint
    language_model: LanguageModelSpec
    """It has no layers if the model runs in the encoder alone."""
    modalities: Mapping[Modality, ModalitySpec] = field(default_factory=dict)
    tokenizer_overrides: TokenizerOverrides = TokenizerOverrides()
    ignored_weights: str = ""
    """A regex for tensors that checkpoints have and the model does not need."""
    replicated_weights: str = ""
    """A regex for the start of the names of large tensors that every tensor-parallel rank holds whole."""
    language_model_class: str = "triptych.models.layers.language_model:LanguageModel"
    """The class that builds the language model from its spec, as `module:name`."""
    frame_captions: str = "triptych.models.video:FrameCaptions"
    """The class whose text goes around a video's frames if they are shown as images, as `module:name`."""
    is_fallback: bool = False
    """Whether the model runs transformers' layers, as `--model-impl` decides, instead of native ones."""
    unused_tower_prefixes: tuple[str, ...] = ()
    """The prefixes of the tensors of the towers that `--language-model-only` leaves out."""
    quantization: str | None = None
    """What weights are converted to as they load: "fp8", "int8" or "int4". Set from `--quantization`."""
    kv_cache_dtypes: KVCacheDtypes = field(default_factory=KVCacheDtypes)
    """Set from `--kv-cache-dtype`, `--dtype` and `--quantization`."""
    pooler: PoolerSpec | None = None
    """Set for a model that embeds or reranks instead of generating."""
    text_tower: TowerSpec | None = None
    """The `TextTower` of a pooling model that has no decoder."""

    @property
    def has_decoder(self) -> bool:
        return bool(self.language_model.layers)

    @property
    def vocab_size(self) -> int:
        return int(self.language_model.vocab_size)

    @property
    def context_length(self) -> int:
        """The most positions that the checkpoint allows."""
        num_positions = int(self.language_model.max_position_embeddings)
        return min((self.pooler and self.pooler.max_tokens) or num_positions, num_positions)

    @property
    def towers_by_input(self) -> dict[str, TowerSpec]:
        """The tower of each modality, and any of "text"."""
        towers: dict[str, TowerSpec] = {name: modality.tower for name, modality in self.modalities.items()}
        return towers | {"text": self.text_tower} if self.text_tower else towers

    @property
    def towers(self) -> list[TowerSpec]:
        """The model's distinct towers."""
        return list(dict.fromkeys(self.towers_by_input.values()))

    @property
    def fingerprint(self) -> str:
        """A string that is equal for services that hold the same weights in the same implementation."""
        implementation = "+transformers" if self.is_fallback else ""
        quantization = f"+{self.quantization}" if self.quantization else ""
        return self.checkpoint.fingerprint + quantization + implementation

    def quantization_of(self, tower: TowerSpec | None) -> str | None:
        """The `quantization` of a tower or, for None, of the language model."""
        # A tower is bound by arithmetic and not by memory, so 4 bits would lose much and gain little.
        return "int8" if tower and self.quantization == "int4" else self.quantization

    def dtype(self, settings: Settings) -> str:
        """The name of the type of the activations of a service with these settings."""
        if settings.uses_tuned_kernels and not settings.is_on_gpu:
            return "float32"
        if settings.requested_dtype != "auto":
            return settings.requested_dtype
        if not settings.is_on_gpu:
            return "float32"
        config = (self.checkpoint.config.get("text_config") or {}) | self.checkpoint.config
        declared = config.get("dtype") or config.get("torch_dtype")
        # Checkpoints that declare float32 were trained in bfloat16.
        return "float16" if declared == "float16" else "bfloat16"

    def kv_cache_layout(self, tp_size: int = 1) -> KVCacheLayout:
        """The language model's cache groups on one tensor-parallel rank."""
        return self._cached_kv_cache_layout(tp_size)

    @functools.cached_property
    def _cached_kv_cache_layout(self) -> Callable[[int], KVCacheLayout]:
        # A layout is found by a search, and planning memory asks for it about a hundred times.
        make = functools.partial(make_kv_cache_layout, self.language_model, dtypes=self.kv_cache_dtypes)
        return functools.lru_cache(maxsize=4)(make)

    def max_step_tokens(self, settings: Settings) -> int:
        """The most tokens in a decoder step: the budget, and a bidirectional span that may overrun it."""
        return settings.token_budget + int(self.language_model.max_bidirectional_tokens)

    def tensor_names(self, tower: TowerSpec | None) -> list[str]:
        """The checkpoint's tensors that belong to a tower or, for None, to the language model."""
        if tower:
            return [name for name in self.checkpoint.tensors if name.startswith(tower.weight_prefixes)]
        tower_prefixes = tuple(prefix for each in self.towers for prefix in each.weight_prefixes)
        tower_prefixes += self.unused_tower_prefixes
        return [name for name in self.checkpoint.tensors if not name.startswith(tower_prefixes)]

    def load_processor(self, modality: Modality) -> Any:
        """Builds the processor of one modality."""
        # transformers would use its defaults in place of a missing file.
        self.checkpoint.require_cached("preprocessor_config.json", "processor_config.json")
        return pkgutil.resolve_name(self.modalities[modality].processor)(self.checkpoint)

    def load_language_model(
        self,
        kernels: Kernels,
        max_tokens: int,
        tp_group: TensorParallelGroup | None = None,
        reader: WeightReader | None = None,
    ) -> LanguageModel:
        """Builds one rank's part of the language model, for steps of up to `max_tokens`."""
        loader = self._weight_loader(None, kernels, reader)
        loader = replace(loader, small_batch=True, tp_group=tp_group or loader.tp_group)
        model: LanguageModel = pkgutil.resolve_name(self.language_model_class)(loader, self, max_tokens)
        return model

    def load_tower(
        self, spec: TowerSpec, kernels: Kernels, max_tokens: int, reader: WeightReader | None = None
    ) -> Tower:
        """Builds a tower for batches of up to `max_tokens` patches or frames."""
        loader = self._weight_loader(spec, kernels, reader)
        tower: Tower = pkgutil.resolve_name(spec.implementation)(loader, self, max_tokens)
        return tower

    def load_streaming_tower(
        self,
        spec: StreamingTowerSpec,
        kernels: Kernels,
        max_tokens: int,
        max_streams: int,
        reader: WeightReader | None = None,
    ) -> StreamingTower:
        """Builds a streaming tower with a KV cache for `max_streams` streams."""
        loader = replace(self._weight_loader(spec, kernels, reader), small_batch=True)
        tower_class = pkgutil.resolve_name(spec.implementation)
        tower: StreamingTower = tower_class(loader, self, max_tokens, max_streams)
        return tower

    def _weight_loader(
        self, tower: TowerSpec | None, kernels: Kernels, reader: WeightReader | None
    ) -> WeightLoader:
        # Imported here because they import torch, which the launcher does without.
        from triptych.checkpoints.weights import WeightReader
        from triptych.models.layers.loader import WeightLoader

        if reader is None:
            num_bytes = sum(self.checkpoint.tensors[name].nbytes for name in self.tensor_names(tower))
            reader = WeightReader(self.checkpoint, num_bytes)
        required_biases = (tower or self.language_model).required_biases
        return WeightLoader(
            reader,
            kernels,
            quantization=self.quantization_of(tower),
            required_biases=required_biases,
            tower_cache_dtype=self.kv_cache_dtypes.tower,
        )
