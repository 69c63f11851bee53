"""The kernel interface on a GPU. No operation of a decode step waits for the device."""

import logging
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.cuda import delta_net, flash_attention, gemm, packing, per_token, triton_attention
from triptych.kernels.cuda.attention_metadata import CudaAttentionMetadata
from triptych.kernels.cuda.experts import CudaExperts
from triptych.kernels.cuda.graphs import GRAPH_BATCH_SIZES, CudaGraphPool
from triptych.kernels.cuda.packing import CudaLinear
from triptych.kernels.elementwise import TorchElementwise
from triptych.kernels.experts import TorchExperts
from triptych.kernels.interface import (
    Activation,
    AttentionMetadata,
    GatedDeltaRule,
    LayerKVCache,
    Linear,
    Norm,
    PagedState,
)
from triptych.kernels.quantization import Weight, concat_weights
from triptych.kernels.split_linear import SplitLinear

logger = logging.getLogger(__name__)


class CudaKernels(TorchElementwise, TorchExperts):
    """The `Kernels` interface on the current CUDA device.

    `spec` describes a language model's KV cache. If flash-attn cannot read that cache, the back end uses
    Triton's small blocks, which waste less memory than the large ones that flash-attn requires.
    """

    def __init__(
        self, dtype: torch.dtype, spec: KVCacheSpec | None = None, *, enforce_eager: bool = False
    ) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.dtype = dtype
        self.name = f"cuda ({torch.cuda.get_device_name()}, {str(dtype).removeprefix('torch.')})"
        self.graph_batch_sizes: tuple[int, ...] = () if enforce_eager else GRAPH_BATCH_SIZES
        self._flash = flash_attention.FlashAttention(dtype)
        self._graph_pool = CudaGraphPool()
        self._logged_attention: set[str] = set()
        if self._flash.unsupported_reason(spec):
            self.block_size = triton_attention.BLOCK_SIZE
        else:
            self.block_size = flash_attention.BLOCK_SIZE

    def pack(
        self,
        weight: Weight | list[Weight],
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        small_batch: bool = False,
        integer_bits: int = 0,
    ) -> Linear:
        if integer_bits:
            raise ValueError("integer products run only on a CPU")
        if isinstance(weight, list):
            weight = concat_weights(weight)
        return packing.pack(weight, bias, activation, self.device, self.dtype)

    def group_experts(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        return CudaExperts(layers)

    def block_bytes(self, spec: KVCacheSpec) -> int:
        element_size = 1 if spec.is_fp8 else self.dtype.itemsize
        return spec.values_per_token * self.block_size * element_size

    def allocate_kv_cache(self, spec: KVCacheSpec, num_blocks: int) -> list[LayerKVCache]:
        return self.view_kv_cache(spec, self.allocate_blocks(num_blocks, self.block_bytes(spec)))

    def allocate_blocks(self, num_blocks: int, block_bytes: int) -> Tensor:
        return torch.empty(num_blocks, block_bytes, dtype=torch.uint8, device=self.device)

    def view_kv_cache(self, spec: KVCacheSpec, blocks: Tensor) -> list[LayerKVCache]:
        self._log_attention(spec)
        elements = blocks[:, : self.block_bytes(spec)].view(torch.uint8 if spec.is_fp8 else self.dtype)
        # A block has flash-attn's layout, and the transposed view has the axes that the interface promises.
        # With MLA only keys are stored.
        shape = (spec.num_layers, -1, self.block_size, spec.num_kv_heads, spec.head_size)
        layers = elements.unflatten(1, shape).movedim(0, 2)
        return [LayerKVCache(keys=layer[0], values=layer[-1], spec=spec) for layer in layers.transpose(3, 4)]

    def allocate_activations(self, num_tokens: int, width: int) -> Tensor:
        return torch.empty(num_tokens, width, dtype=self.dtype, device=self.device)

    def halve_threads(self, halved: bool) -> None:
        """Does nothing, because this back end has no CPU threads."""

    def progress(self) -> int:
        """Never changes, because a GPU's steps are short, and asking a hung GPU would hang too."""
        return 0

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        if isinstance(layer, SplitLinear):
            layer.run(self, x, out, add=add)
            return
        gemm.linear(x, cast(CudaLinear, layer), out, add=add)

    def grouped_linear(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        gemm.grouped_linear(x, cast(CudaExperts, layers), counts, out)

    def project_heads(
        self, x: Tensor, layers: Sequence[Linear], out: Tensor, appended: Tensor | None = None
    ) -> None:
        width = layers[0].out_features
        gemm.project_heads(x, cast(CudaExperts, layers), out[:, :, :width])
        if appended is not None:
            out[:, :, width:].copy_(appended)

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, add: bool = False) -> None:
        per_token.norm(x, layer, out, add=add)

    def embedding(self, token_ids: Tensor, layer: Linear, out: Tensor) -> None:
        self.index_select(layer.weight, token_ids, out)

    def index_select(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        out.copy_(x.index_select(0, indices))

    def rotary_embedding(
        self,
        x: Tensor,
        positions: Tensor,
        cos_sin_cache: Tensor,
        head_size: int | None = None,
        *,
        is_neox_style: bool = True,
    ) -> None:
        per_token.rotary_embedding(x, positions, cos_sin_cache, head_size, is_neox_style=is_neox_style)

    def write_kv_cache(
        self, keys: Tensor, values: Tensor | None, slot_mapping: Tensor, cache: LayerKVCache
    ) -> None:
        per_token.write_kv_cache(keys, values, slot_mapping, cache)

    def prepare_attention(self, attn_metadata: AttentionMetadata) -> CudaAttentionMetadata:
        if isinstance(attn_metadata, CudaAttentionMetadata):
            return attn_metadata
        return CudaAttentionMetadata(**vars(attn_metadata))

    def attention(
        self,
        queries: Tensor,
        cache: LayerKVCache,
        attn_metadata: AttentionMetadata,
        out: Tensor,
        scale: float | None = None,
    ) -> None:
        prepared = self.prepare_attention(attn_metadata)
        scale = scale or cache.spec.head_size**-0.5
        can_use_flash = (
            self.block_size == flash_attention.BLOCK_SIZE
            and not self._flash.unsupported_reason(cache.spec)
            and attn_metadata.kv_starts is None
        )
        if can_use_flash:
            self._flash.attention(queries, cache, prepared, out, scale)
        else:
            triton_attention.attention(queries, cache, prepared, out, scale)

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, state: PagedState, attn_metadata: AttentionMetadata, out: Tensor
    ) -> None:
        delta_net.causal_conv1d(x, weight, state, self.prepare_attention(attn_metadata), out)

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
        delta_net.gated_delta_rule(qkv, ba, z, layer, state, self.prepare_attention(attn_metadata), out)

    def call_eagerly(self, work: Callable[[], None]) -> None:
        work()

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        return self._graph_pool.capture(launch) if as_graph else launch

    def _log_attention(self, spec: KVCacheSpec) -> None:
        """Logs which kernel will read a cache, unless that has been said of another."""
        reason = self._flash.unsupported_reason(spec)
        if not reason and self.block_size != flash_attention.BLOCK_SIZE:
            return  # Another cache has ruled flash-attn out, and says why.
        if reason not in self._logged_attention:
            self._logged_attention.add(reason)
            logger.info("attention: %s", f"Triton, since {reason}" if reason else "flash-attn")
