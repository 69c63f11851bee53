"""The kernel interface on a GPU. No call waits for the device."""

import logging
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.cuda import attention, flash, packing, products, rowwise
from triptych.kernels.cuda.graphs import GRAPH_ROWS, Graphs
from triptych.kernels.cuda.packing import DeviceLinear
from triptych.kernels.cuda.runs import Runs
from triptych.kernels.interface import Activation, AttentionMetadata, LayerKVCache, Linear, Norm
from triptych.kernels.quantization import Weight

logger = logging.getLogger(__name__)

_TRITON_PAGE = 16


class CudaKernels:
    def __init__(self, dtype: torch.dtype, spec: KVCacheSpec | None = None, *, graphs: bool = True) -> None:
        """On the current card. `spec` is that of a language model's cache, whose pages are better small."""
        self.device, self.dtype = torch.device("cuda", torch.cuda.current_device()), dtype
        self.name = f"cuda ({torch.cuda.get_device_name()}, {str(dtype).removeprefix('torch.')})"
        self._flash, self._graphs, self._has_told = flash.Flash(dtype), Graphs(), False
        self.block_size = _TRITON_PAGE if self._flash.problem(spec) else flash.PAGE
        self.graph_batch_sizes: tuple[int, ...] = GRAPH_ROWS if graphs else ()

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        small_batch: bool = False,
    ) -> Linear:
        return packing.pack(weight, bias, activation, self.device, self.dtype)

    def group_experts(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        return packing.adjoin(cast(Sequence[DeviceLinear], layers))

    def block_bytes(self, spec: KVCacheSpec) -> int:
        return spec.values_per_token * self.block_size * (1 if spec.is_fp8 else self.dtype.itemsize)

    def allocate_kv_cache(self, spec: KVCacheSpec, blocks: int) -> list[LayerKVCache]:
        if not self._has_told:
            problem, self._has_told = self._flash.problem(spec), True
            logger.info("attention: %s", f"Triton, since {problem}" if problem else "flash-attn")
        shape = (
            spec.num_layers,
            1 if spec.latent_size else 2,
            blocks,
            self.block_size,
            spec.num_kv_heads,
            spec.head_size,
        )
        layers = torch.empty(shape, dtype=torch.uint8 if spec.is_fp8 else self.dtype, device=self.device)
        return [LayerKVCache(each[0], each[-1], spec) for each in layers.transpose(3, 4)]

    def allocate_activations(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=self.dtype, device=self.device)

    def halve_threads(self, halved: bool) -> None:
        """A GPU has none to give."""

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        products.multiply(x, cast(DeviceLinear, layer), out, add)

    def grouped_linear(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        products.multiply(x, cast(DeviceLinear, layers[0]), out, False, counts)

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, add: bool = False) -> None:
        rowwise.norm(x, layer, out, add)

    def index_select(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(x.index_select(0, rows))

    def rotary_embedding(self, heads: Tensor, positions: Tensor, table: Tensor) -> None:
        rowwise.rotate(heads, positions, table)

    def write_kv_cache(self, keys: Tensor, values: Tensor | None, slots: Tensor, cache: LayerKVCache) -> None:
        rowwise.write_kv_cache(keys, values, slots, cache)

    def prepare_attention(self, attn_metadata: AttentionMetadata) -> Runs:
        return attn_metadata if isinstance(attn_metadata, Runs) else Runs(**vars(attn_metadata))

    def attention(
        self,
        queries: Tensor,
        cache: LayerKVCache,
        attn_metadata: AttentionMetadata,
        out: Tensor,
        scale: float | None = None,
    ) -> None:
        suits_flash = self.block_size == flash.PAGE and not self._flash.problem(cache.spec)
        attend = self._flash.attend if suits_flash and attn_metadata.kv_starts is None else attention.attend
        attend(
            queries, cache, self.prepare_attention(attn_metadata), out, scale or cache.spec.head_size**-0.5
        )

    def call_eagerly(self, work: Callable[[], None]) -> None:
        work()

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        return self._graphs.record(launch) if as_graph else launch
