"""The plain torch back end. It is short enough to check by eye, and the others are tested against it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels import reference_delta_net
from triptych.kernels.elementwise import TorchElementwise
from triptych.kernels.experts import TorchExperts
from triptych.kernels.integer_rounding import (
    MAX_SAMPLED_ROWS,
    column_scales,
    keeps_codes,
    round_inputs,
    round_weight,
)
from triptych.kernels.interface import Activation, AttentionMetadata, Kernels, LayerKVCache, Linear, Norm
from triptych.kernels.per_head import project_each_head
from triptych.kernels.quantization import FP8, Weight, cast_to_fp8, concat_weights
from triptych.kernels.split_linear import SplitLinear


def loop_over_experts(
    kernels: Kernels, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor
) -> None:
    """Implements `grouped_linear` as one `linear` call an expert."""
    start = 0
    for layer, count in zip(layers, counts.tolist(), strict=True):
        if count:
            kernels.linear(x[start : start + count], layer, out[start : start + count])
            start += count


@dataclass(frozen=True)
class _IntegerLinear(Linear):
    """A layer whose weight has been rounded, and whose inputs will be."""

    is_rotated: bool
    input_scales: Tensor


class ReferenceKernels(TorchElementwise, TorchExperts):
    """The `Kernels` interface in plain torch. A token's bits may depend on the batch that it is in."""

    name = "reference"
    graph_batch_sizes: tuple[int, ...] = ()
    block_size = 16

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype
        self.device = torch.get_default_device()
        self._num_gemms = 0

    def pack(
        self,
        weight: Weight | list[Weight],
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        small_batch: bool = False,
        integer_bits: int = 0,
    ) -> Linear:
        if isinstance(weight, list):
            weight = concat_weights(weight)
        in_features = weight.shape[1]
        make_layer: Callable[..., Linear] = Linear
        if integer_bits:
            scales = torch.ones(in_features)
            if integer_bits == 4 and isinstance(weight, Tensor):
                scales = column_scales(weight[:: cdiv(len(weight), MAX_SAMPLED_ROWS)])
                weight = weight * scales
            is_rotated = not keeps_codes(weight, integer_bits)
            make_layer = partial(_IntegerLinear, is_rotated=is_rotated, input_scales=1 / scales)
            weight = round_weight(weight, integer_bits)
        elif not isinstance(weight, Tensor):
            weight = weight.float()
        return make_layer(
            weight=weight.to(self.dtype, copy=True),
            bias=None if bias is None else bias.to(self.dtype, copy=True),
            activation=activation,
            in_features=in_features,
            out_features=len(weight) // 2 if activation.is_gated else len(weight),
        )

    def group_experts(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        return layers

    def block_bytes(self, spec: KVCacheSpec) -> int:
        element_size = 1 if spec.is_fp8 else self.dtype.itemsize
        return spec.values_per_token * self.block_size * element_size

    def allocate_kv_cache(self, spec: KVCacheSpec, num_blocks: int) -> list[LayerKVCache]:
        return self.view_kv_cache(spec, self.allocate_blocks(num_blocks, self.block_bytes(spec)))

    def allocate_blocks(self, num_blocks: int, block_bytes: int) -> Tensor:
        return torch.empty(num_blocks, block_bytes, dtype=torch.uint8)

    def view_kv_cache(self, spec: KVCacheSpec, blocks: Tensor) -> list[LayerKVCache]:
        elements = blocks[:, : self.block_bytes(spec)].view(torch.uint8 if spec.is_fp8 else self.dtype)
        # With MLA only keys are stored, and the values are a view of the start of each key.
        value_size = spec.latent_size or spec.head_size
        shape = (spec.num_layers, -1, spec.num_kv_heads, self.block_size, spec.head_size)
        layers = elements.unflatten(1, shape).movedim(0, 2)
        return [
            LayerKVCache(keys=layer[0], values=layer[-1, ..., :value_size], spec=spec) for layer in layers
        ]

    def allocate_activations(self, num_tokens: int, width: int) -> Tensor:
        return torch.empty(num_tokens, width, dtype=self.dtype)

    def halve_threads(self, halved: bool) -> None:
        """Does nothing, because torch's thread count belongs to the whole process."""

    def progress(self) -> int:
        return self._num_gemms

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        if isinstance(layer, SplitLinear):
            layer.run(self, x, out, add=add)
            return
        self._num_gemms += 1
        if isinstance(layer, _IntegerLinear):
            x = round_inputs(x * layer.input_scales, rotate=layer.is_rotated).to(self.dtype)
        y = functional.linear(x, layer.weight, layer.bias)
        match layer.activation:
            case Activation.GELU:
                y = functional.gelu(y)
            case Activation.GELU_TANH:
                y = functional.gelu(y, approximate="tanh")
            case Activation.QUICK_GELU:
                y = y * torch.sigmoid(1.702 * y)
            case Activation.SWIGLU:
                gate, up = y.chunk(2, dim=1)
                y = functional.silu(gate) * up
            case Activation.GEGLU_TANH:
                gate, up = y.chunk(2, dim=1)
                y = functional.gelu(gate, approximate="tanh") * up
            case Activation.SILU_AND_MUL:
                y = functional.silu(y) * out
            case Activation.GELU_TANH_AND_MUL:
                y = functional.gelu(y, approximate="tanh") * out
        out.copy_(out + y if add else y)

    def project_heads(
        self, x: Tensor, layers: Sequence[Linear], out: Tensor, appended: Tensor | None = None
    ) -> None:
        project_each_head(self, x, layers, out, appended)

    def grouped_linear(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        loop_over_experts(self, x, layers, counts, out)

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, add: bool = False) -> None:
        heads = x.unflatten(1, (-1, len(layer.weight)))
        if layer.bias is None:
            heads = functional.rms_norm(heads, layer.weight.shape, layer.weight, layer.eps)
        else:
            heads = functional.layer_norm(heads, layer.weight.shape, layer.weight, layer.bias, layer.eps)
        y = heads.flatten(1)
        out.copy_(out + y if add else y)

    def embedding(self, token_ids: Tensor, layer: Linear, out: Tensor) -> None:
        self.index_select(layer.weight, token_ids, out)

    def index_select(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        out.copy_(x[indices])

    def rotary_embedding(
        self,
        x: Tensor,
        positions: Tensor,
        cos_sin_cache: Tensor,
        head_size: int | None = None,
        *,
        is_neox_style: bool = True,
    ) -> None:
        rotary_dim = cos_sin_cache.shape[1]
        cos, sin = cos_sin_cache[positions, None].chunk(2, dim=2)
        rotary_part = x.unflatten(1, (-1, head_size or rotary_dim))[..., :rotary_dim]
        if is_neox_style:
            x1, x2 = rotary_part.chunk(2, dim=2)
        else:
            x1, x2 = rotary_part.unflatten(2, (-1, 2)).unbind(dim=3)
        rotated_x1 = x1 * cos - x2 * sin
        x2.copy_(x2 * cos + x1 * sin)
        x1.copy_(rotated_x1)

    def write_kv_cache(
        self, keys: Tensor, values: Tensor | None, slot_mapping: Tensor, cache: LayerKVCache
    ) -> None:
        block_ids = slot_mapping // self.block_size
        block_offsets = slot_mapping % self.block_size
        for new, cached in ((keys, cache.keys), (values, cache.values)):
            if new is not None:
                stored = cast_to_fp8(new) if cache.spec.is_fp8 else new
                cached[block_ids, :, block_offsets] = stored.unflatten(1, (cached.shape[1], -1))

    def prepare_attention(self, attn_metadata: AttentionMetadata) -> AttentionMetadata:
        return attn_metadata

    def attention(
        self,
        queries: Tensor,
        cache: LayerKVCache,
        attn_metadata: AttentionMetadata,
        out: Tensor,
        scale: float | None = None,
    ) -> None:
        for seq_index in attn_metadata.seq_indices.unique():
            in_sequence = attn_metadata.seq_indices == seq_index
            kv_lens = attn_metadata.kv_lens[in_sequence, None]
            max_kv_len = int(kv_lens.max())
            block_table = attn_metadata.block_tables[seq_index]
            keys = self._gather(cache.keys, block_table, max_kv_len, cache.spec.is_fp8)
            values = self._gather(cache.values, block_table, max_kv_len, cache.spec.is_fp8)

            positions = torch.arange(max_kv_len)
            mask = positions < kv_lens
            if attn_metadata.kv_starts is not None:
                mask &= positions >= attn_metadata.kv_starts[in_sequence, None]
            elif attn_metadata.sliding_window:
                mask &= positions >= kv_lens - attn_metadata.sliding_window

            heads = queries[in_sequence].unflatten(1, (-1, keys.shape[-1])).transpose(0, 1)[None]
            output = functional.scaled_dot_product_attention(
                heads, keys, values, mask, scale=scale, enable_gqa=True
            )
            out[in_sequence] = output[0].transpose(0, 1).flatten(1)

    causal_conv1d = staticmethod(reference_delta_net.causal_conv1d)
    gated_delta_rule = staticmethod(reference_delta_net.gated_delta_rule)

    def call_eagerly(self, work: Callable[[], None]) -> None:
        work()

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        return launch

    def _gather(self, cached: Tensor, block_table: Tensor, kv_len: int, is_fp8: bool) -> Tensor:
        """Returns one sequence's cached keys or values as [1, num_kv_heads, kv_len, head_size]."""
        blocks = cached[block_table[: cdiv(kv_len, self.block_size)]]
        gathered = blocks.transpose(0, 1).flatten(1, 2)[None, :, :kv_len]
        return gathered.view(FP8).to(self.dtype) if is_fp8 else gathered
