"""The plain torch back end: short enough to check by eye, and the standard for the others."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.groups import one_by_one
from triptych.kernels.interface import Activation, AttentionMetadata, LayerKVCache, Linear, Norm
from triptych.kernels.quantization import FP8, Weight, cast_to_fp8


class ReferenceKernels:
    name = "reference"
    graph_batch_sizes: tuple[int, ...] = ()
    block_size = 16

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype, self.device = dtype, torch.get_default_device()

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        small_batch: bool = False,
    ) -> Linear:
        weight = weight if isinstance(weight, Tensor) else weight.float()
        outputs = len(weight) // 2 if activation.is_gated else len(weight)
        bias = None if bias is None else bias.to(self.dtype, copy=True)
        return Linear(weight.to(self.dtype, copy=True), bias, activation, weight.shape[1], outputs)

    def group_experts(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        return layers

    def block_bytes(self, spec: KVCacheSpec) -> int:
        return spec.values_per_token * self.block_size * (1 if spec.is_fp8 else self.dtype.itemsize)

    def allocate_kv_cache(self, spec: KVCacheSpec, blocks: int) -> list[LayerKVCache]:
        shape = (
            spec.num_layers,
            1 if spec.latent_size else 2,
            blocks,
            spec.num_kv_heads,
            self.block_size,
            spec.head_size,
        )
        layers = torch.empty(shape, dtype=torch.uint8 if spec.is_fp8 else self.dtype)
        return [LayerKVCache(each[0], each[-1, ..., : spec.latent_size or None], spec) for each in layers]

    def allocate_activations(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=self.dtype)

    def halve_threads(self, halved: bool) -> None:
        """torch's threads belong to the process, and are left as they are."""

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        y = functional.linear(x, layer.weight, layer.bias)
        match layer.activation:
            case Activation.GELU:
                y = functional.gelu(y)
            case Activation.GELU_TANH:
                y = functional.gelu(y, approximate="tanh")
            case Activation.QUICK_GELU:
                y = y * torch.sigmoid(1.702 * y)
            case Activation.SWIGLU:
                gate, value = y.chunk(2, dim=1)
                y = functional.silu(gate) * value
            case Activation.GEGLU_TANH:
                gate, value = y.chunk(2, dim=1)
                y = functional.gelu(gate, approximate="tanh") * value
        out.copy_(out + y if add else y)

    def grouped_linear(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        one_by_one(self, x, layers, counts, out)

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, add: bool = False) -> None:
        heads, shape = x.unflatten(1, (-1, len(layer.weight))), layer.weight.shape
        if layer.bias is None:
            y = functional.rms_norm(heads, shape, layer.weight, layer.eps).flatten(1)
        else:
            y = functional.layer_norm(heads, shape, layer.weight, layer.bias, layer.eps).flatten(1)
        out.copy_(out + y if add else y)

    def index_select(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(x[rows])

    def rotary_embedding(self, heads: Tensor, positions: Tensor, table: Tensor) -> None:
        cos, sin = table[positions, None].chunk(2, dim=2)
        first, second = heads.unflatten(1, (-1, table.shape[1])).chunk(2, dim=2)
        heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).flatten(1))

    def write_kv_cache(self, keys: Tensor, values: Tensor | None, slots: Tensor, cache: LayerKVCache) -> None:
        blocks, offsets = slots // self.block_size, slots % self.block_size
        for rows, store in ((keys, cache.keys), (values, cache.values)):
            if rows is not None:
                stored = cast_to_fp8(rows) if cache.spec.is_fp8 else rows
                store[blocks, :, offsets] = stored.unflatten(1, (store.shape[1], -1))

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
        for sequence in attn_metadata.seq_indices.unique():
            rows = attn_metadata.seq_indices == sequence
            lengths = attn_metadata.kv_lens[rows]
            longest = int(lengths.max())
            blocks = attn_metadata.block_tables[sequence, : cdiv(longest, self.block_size)]
            keys, values = (
                store[blocks].transpose(0, 1).flatten(1, 2)[None, :, :longest]
                for store in (cache.keys, cache.values)
            )
            if cache.spec.is_fp8:
                keys, values = keys.view(FP8).to(self.dtype), values.view(FP8).to(self.dtype)
            heads = queries[rows].unflatten(1, (-1, keys.shape[-1])).transpose(0, 1)[None]
            mask = torch.arange(longest) < lengths[:, None]
            if attn_metadata.kv_starts is not None:
                mask &= torch.arange(longest) >= attn_metadata.kv_starts[rows, None]
            elif attn_metadata.sliding_window:
                mask &= torch.arange(longest) >= lengths[:, None] - attn_metadata.sliding_window
            attended = functional.scaled_dot_product_attention(
                heads, keys, values, mask, scale=scale, enable_gqa=True
            )
            out[rows] = attended[0].transpose(0, 1).flatten(1)

    def call_eagerly(self, work: Callable[[], None]) -> None:
        work()

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        return launch
