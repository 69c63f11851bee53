"""What a back end must provide.

Activations are matrices with one row for each token of a packed batch; their rows may be strided.
Every operation writes into a buffer that the caller owns, so a pass can be captured and replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from torch import Tensor, device, dtype

from triptych.core.cache_spec import CacheSpec
from triptych.kernels.quantised import Weight


class Activation(IntEnum):
    NONE = 0
    GELU = 1
    GELU_TANH = 2
    SWIGLU = 3
    """The weight holds the gate's rows, then as many value rows: silu(gate) * value."""
    QUICK_GELU = 4


@dataclass(frozen=True)
class Linear:
    """A layer made by `Kernels.pack`. Only the back end that packed the tensors can read them."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Norm:
    """Layer normalisation, or RMS normalisation where there is no bias. A wider row is several heads."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class LayerCache:
    """One layer's blocks. Both start with the axes [block, KV head]; the back end lays out the rest."""

    keys: Tensor
    values: Tensor
    spec: CacheSpec


@dataclass(frozen=True)
class Visibility:
    """Which cached positions each row attends to. The tensors are int64; a sequence's rows are adjacent."""

    sequences: Tensor
    """[rows] The row's line in `block_tables`."""
    lengths: Tensor
    """[rows] The row sees this many positions, from the first."""
    block_tables: Tensor
    """[sequences, blocks]"""
    window: int = 0
    """Unless 0, the row sees only the last so many of its positions."""
    is_causal: bool = True
    """A row sees one more position than the row before it in its sequence. Otherwise they see the same."""
    longest_run: int = 0
    """Unless 0, no sequence has more rows."""


class Kernels(Protocol):
    name: str
    device: device
    """Where every operand must be."""
    dtype: dtype
    """The type of activations and of the cache."""
    block_size: int
    graph_rows: tuple[int, ...]
    """The batch sizes that are worth capturing as graphs, if any."""

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        few_rows: bool = False,
    ) -> Linear:
        """Copies an [outputs, inputs] weight, quantised or of any floating type, into the back end's layout.

        `few_rows` says that most calls will have few, as a language model's do and a tower's do not.
        """

    def group(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        """Layers of one shape, made ready for `linear_groups`."""

    def block_bytes(self, spec: CacheSpec) -> int:
        """The size of one cache block, over all layers."""

    def allocate_cache(self, spec: CacheSpec, blocks: int) -> list[LayerCache]:
        """Reserves the cache without touching its pages."""

    def allocate_rows(self, rows: int, width: int) -> Tensor:
        """A matrix for activations, which lasts as long as the back end."""

    def halve_threads(self, halved: bool) -> None:
        """From now on, leaves half the cores to other processes, or takes them back."""

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        """Writes activation(x @ weight.T + bias) to `out`, or adds it to `out`."""

    def linear_groups(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        """Each layer takes the next so many rows. In a captured pass, it belongs within `call`."""

    def norm(self, x: Tensor, layer: Norm, out: Tensor) -> None: ...

    def select_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None: ...

    def rotate(self, heads: Tensor, positions: Tensor, table: Tensor) -> None:
        """Rotary embedding, in place. A line of `table` holds a position's cosines, then its sines."""

    def write_cache(self, keys: Tensor, values: Tensor | None, slots: Tensor, cache: LayerCache) -> None:
        """Stores row i at `slots[i]`, which is block * block_size + offset. A latent has no values.

        In a graph, a row that is only padding has the slot -1.
        """

    def prepare(self, visible: Visibility) -> Visibility:
        """For the layers of one pass, which can then share what is worked out from it."""

    def attend(
        self, queries: Tensor, cache: LayerCache, visible: Visibility, out: Tensor, scale: float | None = None
    ) -> None:
        """Scaled dot-product attention. Adjacent query heads share a KV head."""

    def call(self, work: Callable[[], None]) -> None:
        """Does other work between two kernels, in a captured pass too."""

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        """Returns a function that repeats the kernel calls of `launch` on the buffers' contents by then.

        `launch` may slice tensors but must compute through this interface alone. To make a graph,
        it is also run now.
        """
