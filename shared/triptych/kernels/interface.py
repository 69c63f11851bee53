"""What a back end must provide.

Activations are matrices with one row for each token of a packed batch; their rows may be strided.
Every operation writes into a buffer that the caller owns, so a pass can be captured and replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from torch import Tensor, device, dtype

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.quantization import Weight


class Activation(IntEnum):
    NONE = 0
    GELU = 1
    GELU_TANH = 2
    SWIGLU = 3
    """The weight holds the gate's rows, then as many value rows: silu(gate) * value."""
    QUICK_GELU = 4
    GEGLU_TANH = 5
    """Gated like SWIGLU: gelu_tanh(gate) * up."""

    @property
    def is_gated(self) -> bool:
        """Whether the weight stacks a gate and an up projection, so that it has two rows for each output."""
        return self in (Activation.SWIGLU, Activation.GEGLU_TANH)


@dataclass(frozen=True)
class Linear:
    """A layer made by `Kernels.pack`. Only the back end that packed the tensors can read them."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation
    in_features: int
    out_features: int


@dataclass(frozen=True)
class Norm:
    """Layer normalisation, or RMS normalisation where there is no bias. A wider row is several heads."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class LayerKVCache:
    """One layer's blocks. Both start with the axes [block, KV head]; the back end lays out the rest."""

    keys: Tensor
    values: Tensor
    spec: KVCacheSpec


@dataclass(frozen=True)
class AttentionMetadata:
    """Which cached positions each row attends to. The tensors are int64; a sequence's rows are adjacent."""

    seq_indices: Tensor
    """[rows] The row's line in `block_tables`."""
    kv_lens: Tensor
    """[rows] The row sees this many positions, from the first."""
    block_tables: Tensor
    """[sequences, blocks]"""
    sliding_window: int = 0
    """Unless 0, the row sees only the last so many of its positions."""
    is_causal: bool = True
    """A row sees one more position than the row before it in its sequence. Otherwise they see the same."""
    max_query_len: int = 0
    """Unless 0, no sequence has more rows."""
    kv_starts: Tensor | None = None
    """[num_tokens] When set, token i attends to exactly the positions kv_starts[i] <= p < kv_lens[i].

    `sliding_window` and `is_causal` are then ignored. Within a sequence, neither tensor may decrease.
    """


class Kernels(Protocol):
    name: str
    device: device
    """Where every operand must be."""
    dtype: dtype
    """The type of activations and of the cache."""
    block_size: int
    graph_batch_sizes: tuple[int, ...]
    """The batch sizes that are worth capturing as graphs, if any."""

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        small_batch: bool = False,
    ) -> Linear:
        """Copies an [outputs, inputs] weight, quantised or of any floating type, into the back end's layout.

        `small_batch` says that most calls will have few, as a language model's do and a tower's do not.
        """

    def group_experts(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        """Layers of one shape, made ready for `grouped_linear`."""

    def block_bytes(self, spec: KVCacheSpec) -> int:
        """The size of one cache block, over all layers."""

    def allocate_kv_cache(self, spec: KVCacheSpec, blocks: int) -> list[LayerKVCache]:
        """Reserves the cache without touching its pages."""

    def allocate_activations(self, rows: int, width: int) -> Tensor:
        """A matrix for activations, which lasts as long as the back end."""

    def halve_threads(self, halved: bool) -> None:
        """From now on, leaves half the cores to other processes, or takes them back."""

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        """Writes activation(x @ weight.T + bias) to `out`, or adds it to `out`."""

    def grouped_linear(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        """Each layer takes the next so many rows. In a captured pass, it belongs within `call`."""

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, add: bool = False) -> None:
        """Writes the normalized `x` to `out`, or adds it to `out`."""

    def index_select(self, x: Tensor, rows: Tensor, out: Tensor) -> None: ...

    def rotary_embedding(self, heads: Tensor, positions: Tensor, table: Tensor) -> None:
        """Rotary embedding, in place. A line of `table` holds a position's cosines, then its sines."""

    def write_kv_cache(self, keys: Tensor, values: Tensor | None, slots: Tensor, cache: LayerKVCache) -> None:
        """Stores row i at `slots[i]`, which is block * block_size + offset. A latent has no values.

        In a graph, a row that is only padding has the slot -1.
        """

    def prepare_attention(self, attn_metadata: AttentionMetadata) -> AttentionMetadata:
        """For the layers of one pass, which can then share what is worked out from it."""

    def attention(
        self,
        queries: Tensor,
        cache: LayerKVCache,
        attn_metadata: AttentionMetadata,
        out: Tensor,
        scale: float | None = None,
    ) -> None:
        """Scaled dot-product attention. Adjacent query heads share a KV head."""

    def call_eagerly(self, work: Callable[[], None]) -> None:
        """Does other work between two kernels, in a captured pass too."""

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        """Returns a function that repeats the kernel calls of `launch` on the buffers' contents by then.

        `launch` may slice tensors but must compute through this interface alone. To make a graph,
        it is also run now.
        """
