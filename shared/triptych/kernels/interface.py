"""The operations that every back end provides, and the types of their operands.

Activations are [num_tokens, width] matrices over a packed batch, and their rows may be strided.
Every operation writes into a buffer that the caller owns, so a forward pass can be captured and replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from torch import Tensor, device, dtype

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.quantization import Weight

L2_NORM_EPS = 1e-6
"""What the delta rule adds to the squared length of a query or a key before normalizing it."""


class Activation(IntEnum):
    """An activation function that is fused into a linear layer."""

    NONE = 0
    GELU = 1
    GELU_TANH = 2
    SWIGLU = 3
    """silu(gate) * up. The weight stacks the gate projection on top of the up projection."""
    QUICK_GELU = 4
    GEGLU_TANH = 5
    """gelu_tanh(gate) * up, with the weight stacked as for SWIGLU."""
    SILU_AND_MUL = 6
    """silu(gate) * up, where the weight is the gate alone and `out` already holds up."""
    GELU_TANH_AND_MUL = 7
    """gelu_tanh(gate) * up, with the operands as for SILU_AND_MUL."""

    @property
    def is_gated(self) -> bool:
        """Whether the weight stacks a gate and an up projection, so that it has two rows for each output."""
        return self in (Activation.SWIGLU, Activation.GEGLU_TANH)


@dataclass(frozen=True)
class Linear:
    """A linear layer made by `Kernels.pack`. Only the back end that packed its tensors can read them."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation
    in_features: int
    out_features: int
    """The width of the output, which for a gated activation is half the number of the weight's rows."""


@dataclass(frozen=True)
class Norm:
    """A LayerNorm, or an RMSNorm if `bias` is None.

    An input that is several times as wide as `weight` is normalized one head at a time.
    """

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class GatedDeltaRule:
    """The sizes and parameters of a gated delta net's recurrence."""

    num_key_heads: int
    key_head_dim: int
    decay_rates: Tensor
    """float32 [num_value_heads] exp(A_log)."""
    dt_bias: Tensor
    """float32 [num_value_heads]"""
    norm: Norm
    """The RMSNorm of each head's output."""

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """The number of value heads, and the rows (`key_head_dim`) and columns of each one's matrix."""
        return len(self.decay_rates), self.key_head_dim, len(self.norm.weight)


@dataclass(frozen=True)
class LayerKVCache:
    """One layer's paged KV cache.

    `keys` and `values` start with the axes [num_blocks, num_kv_heads]. The back end lays out the rest.
    Their blocks are not adjacent in memory: a block's other layers lie between them.
    """

    keys: Tensor
    values: Tensor
    spec: KVCacheSpec


@dataclass(frozen=True)
class PagedState:
    """Where one part of a recurrent layer's state lies in the pool of cache blocks.

    A sequence's state is one float32 array: the blocks of its block table, joined in order. Its
    `AttentionMetadata` has `kv_lens` one above each token's position. So a sequence starts from zeros at a
    token whose kv_len is 1. A token whose kv_len is 0 pads a CUDA graph, and changes no state.
    """

    blocks: Tensor
    """[num_blocks, block_bytes // 4] The whole pool as float32, with each block contiguous."""
    offset: int
    """The index of the part's first element in a sequence's state. The back end lays out the rest."""


@dataclass(frozen=True)
class AttentionMetadata:
    """The cached positions that each token of a batch attends to.

    All tensors are int64, and a sequence's tokens are adjacent. Positions count from the start of the
    sequence's block table.
    """

    seq_indices: Tensor
    """[num_tokens] The index of each token's sequence in `block_tables`."""
    kv_lens: Tensor
    """[num_tokens] Token i attends to positions below kv_lens[i]."""
    block_tables: Tensor
    """[num_seqs, max_num_blocks] The block ids of each sequence, in order."""
    sliding_window: int = 0
    """A token attends only to this many positions, the last ones below its kv_len. 0 is no limit."""
    is_causal: bool = True
    """True if `kv_lens` grows by one with each token of a sequence, and False if it is constant."""
    max_query_len: int = 0
    """An upper bound on the number of tokens that one sequence has in the batch, or 0 if unknown."""
    kv_starts: Tensor | None = None
    """[num_tokens] When set, token i attends to exactly the positions kv_starts[i] <= p < kv_lens[i].

    `sliding_window` and `is_causal` are then ignored. Within a sequence, neither tensor may decrease.
    """


RENORMALIZATION_EPS = 1e-20
"""Keeps the weights finite if all of a token's sigmoids underflow."""


@dataclass(frozen=True)
class Routing:
    """How router logits become a token's experts and their weights. `RouterSpec` describes the fields."""

    is_sigmoid: bool
    num_groups: int
    topk_groups: int
    renormalize: bool
    correction_bias: Tensor | None
    """float32 [num_experts]"""
    expert_scales: Tensor
    """float32 [num_experts] The factor on each expert's weight, after any renormalization."""


@dataclass(frozen=True)
class ExpertAssignment:
    """The experts of a batch's tokens. A *row* is one token for one expert, and rows are sorted by expert.

    All tensors are contiguous, and all but the weights are int64.
    """

    topk_ids: Tensor
    """[num_tokens, top_k] Each token's experts, the best first."""
    topk_weights: Tensor
    """float32 [num_tokens, top_k]"""
    topk_rows: Tensor
    """[num_tokens, top_k] The row of each of a token's experts."""
    token_indices: Tensor
    """[num_tokens * top_k] The token of each row."""
    tokens_per_expert: Tensor
    """[num_experts]"""


class Kernels(Protocol):
    """A back end: the operations that models are built from, on one device."""

    name: str
    """A description of the back end for the log."""
    device: device
    """The device that every operand must be on."""
    dtype: dtype
    """The type of activations, and of a KV cache unless `KVCacheSpec.dtype` or `--dtype` narrows it."""
    block_size: int
    """The number of tokens in a KV cache block."""
    graph_batch_sizes: tuple[int, ...]
    """The batch sizes, in tokens, that are worth capturing as CUDA graphs. Empty if there are no graphs."""

    def pack(
        self,
        weight: Weight | list[Weight],
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        small_batch: bool = False,
        integer_bits: int = 0,
    ) -> Linear:
        """Copies an [out_features, in_features] weight, quantized or not, into the back end's layout.

        A list holds weights with one `storage_key`, which are concatenated along their output features.
        `small_batch` says that most calls will have few tokens, as in a language model and unlike a tower.
        With `integer_bits`, 8 or 4, the weight and every input are rounded as `integer_rounding` describes.
        """

    def group_experts(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        """Prepares packed layers of one shape, one for each expert, for `grouped_linear`."""

    def block_bytes(self, spec: KVCacheSpec) -> int:
        """Returns the size in bytes of one KV cache block, summed over the layers of `spec`."""

    def allocate_kv_cache(self, spec: KVCacheSpec, num_blocks: int) -> list[LayerKVCache]:
        """Reserves a KV cache for each layer of `spec`, without touching its memory pages."""

    def allocate_blocks(self, num_blocks: int, block_bytes: int) -> Tensor:
        """Reserves [num_blocks, block_bytes] uint8 for a pool of cache blocks, without touching its pages."""

    def view_kv_cache(self, spec: KVCacheSpec, blocks: Tensor) -> list[LayerKVCache]:
        """Views the first `block_bytes(spec)` bytes of each of a pool's blocks as the layers of `spec`."""

    def allocate_activations(self, num_tokens: int, width: int) -> Tensor:
        """Returns an uninitialized [num_tokens, width] buffer, which may last as long as the back end."""

    def halve_threads(self, halved: bool) -> None:
        """Makes later calls leave half the CPU cores to other processes, or use them all again."""

    def progress(self) -> int:
        """Returns a number that keeps changing while a long step advances. Any thread may call this."""

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        """Writes activation(x @ weight.T + bias) to `out`, or with `add` adds it to `out`."""

    def grouped_linear(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        """Runs a grouped GEMM over tokens sorted by expert: `layers[i]` takes the next `counts[i]` tokens.

        `layers` come from `group_experts`, and `counts` add up to the number of rows.
        """

    def project_heads(
        self, x: Tensor, layers: Sequence[Linear], out: Tensor, appended: Tensor | None = None
    ) -> None:
        """Applies `layers[i]` to head i of `x`, and writes the result, then head i of `appended`, to `out`'s.

        The tensors are [num_tokens, num_heads, width]. `layers` are plain, and come from `group_experts`.
        """

    def select_experts(self, router_logits: Tensor, routing: Routing, out: ExpertAssignment) -> None:
        """Fills `out` with the experts that [num_tokens, num_experts] logits choose, and their weights."""

    def sum_experts(
        self, rows: Tensor, assignment: ExpertAssignment, out: Tensor, *, add: bool = False
    ) -> None:
        """Writes each token's weighted sum of its experts' `rows` to `out`, or with `add` adds it there."""

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, add: bool = False) -> None:
        """Writes the normalized `x` to `out`, or with `add` adds it to `out`."""

    def embedding(self, token_ids: Tensor, layer: Linear, out: Tensor) -> None:
        """Writes weight[token_ids] to `out`, for a layer that is neither quantized nor gated: a tied head."""

    def index_select(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        """Writes x[indices] to `out`."""

    def add(self, x: Tensor, y: Tensor, out: Tensor) -> None:
        """Writes x + y to `out`. In every element-wise operation shapes are equal, and `out` may be `x`."""

    def multiply(self, x: Tensor, y: Tensor, out: Tensor) -> None:
        """Writes x * y to `out`."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        """Writes x * sigmoid(gate) to `out`."""

    def gelu_tanh_gate(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        """Writes x * gelu_tanh(gate) to `out`, for a gate that cannot be fused into its linear layer."""

    def scale(self, x: Tensor, factor: float, out: Tensor) -> None:
        """Writes x * factor to `out`."""

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor) -> None:
        """Writes `x`, limited to the range from `low` to `high`, to `out`."""

    def soft_cap(self, x: Tensor, cap: float, out: Tensor) -> None:
        """Writes tanh(x / cap) * cap to `out`."""

    def rotary_embedding(
        self,
        x: Tensor,
        positions: Tensor,
        cos_sin_cache: Tensor,
        head_size: int | None = None,
        *,
        is_neox_style: bool = True,
    ) -> None:
        """Applies rotary embedding in place to `x`, which is [num_tokens, num_heads * head_size].

        `cos_sin_cache` is [num_positions, rotary_dim]: each position's cosines, followed by its sines. The
        first `rotary_dim` elements of each head are rotated, and `head_size` defaults to `rotary_dim`.
        NeoX's style pairs the two halves of those elements, and GPT-J's pairs adjacent ones.
        """

    def write_kv_cache(
        self, keys: Tensor, values: Tensor | None, slot_mapping: Tensor, cache: LayerKVCache
    ) -> None:
        """Stores token i's key and value in slot `slot_mapping[i]`, which is block * block_size + offset.

        `keys` and `values` are [num_tokens, num_kv_heads * head_size], and `values` is None for MLA.
        In a CUDA graph, a padding token has the slot -1 and is not stored.
        """

    def prepare_attention(self, attn_metadata: AttentionMetadata) -> AttentionMetadata:
        """Returns metadata for one forward pass, whose layers then share what is derived from it."""

    def attention(
        self,
        queries: Tensor,
        cache: LayerKVCache,
        attn_metadata: AttentionMetadata,
        out: Tensor,
        scale: float | None = None,
    ) -> None:
        """Writes the paged attention of `queries`, [num_tokens, num_heads * head_size], to `out`.

        Adjacent query heads share a KV head. With MLA, a head of `out` is `latent_size` wide.
        `scale` defaults to head_size ** -0.5.
        """

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, state: PagedState, attn_metadata: AttentionMetadata, out: Tensor
    ) -> None:
        """Writes silu of the depthwise causal convolution of `x` to `out`, which must not be `x`.

        `weight` is [kernel_size, num_channels]. `state` holds each sequence's last kernel_size - 1 inputs.
        """

    def gated_delta_rule(
        self,
        qkv: Tensor,
        ba: Tensor,
        z: Tensor,
        layer: GatedDeltaRule,
        state: PagedState,
        attn_metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        """Updates each sequence's matrices in `state`, and writes norm(outputs) * silu(z) to `out`.

        `qkv` holds all queries, then keys, then values. `ba` holds each value head's b, then each one's a.
        With q and k normalized to length 1, a token changes its head's matrix S as follows:

            S *= exp(-decay_rate * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            output = q @ S * key_head_dim ** -0.5
        """

    def call_eagerly(self, work: Callable[[], None]) -> None:
        """Calls `work` between two kernels. A captured forward pass calls it again at every replay.

        A CUDA graph instead replays the device operations that `work` made.
        """

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        """Returns a function that replays the kernel calls of `launch` on the buffers' current contents.

        `launch` may slice tensors, but must compute only through this interface. With `as_graph`, a GPU
        back end records a CUDA graph, which also runs `launch` now.
        """
