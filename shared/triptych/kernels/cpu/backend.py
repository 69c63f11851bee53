"""Turns calls on tensors into lines of a program. Kernels trust their operands, so this checks them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.core.sizes import KIB
from triptych.kernels.cpu import attention, linear, packing, rowwise
from triptych.kernels.cpu.memory import Arena, reserve
from triptych.kernels.cpu.pool import Pool
from triptych.kernels.cpu.program import Operation, Program
from triptych.kernels.cpu.target import CPU_NAME, LANES, PANEL, TILE_ROWS
from triptych.kernels.groups import one_by_one
from triptych.kernels.interface import Activation, AttentionMetadata, LayerKVCache, Linear, Norm
from triptych.kernels.quantization import Weight

_NO_BIAS = torch.zeros(PANEL)
_ROW_BLOCK_BYTES = 384 * KIB
"""A block of input rows stays in the core's own cache while the panels pass by."""


def _matrix(x: Tensor, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> tuple[int, int]:
    """The address and the row stride."""
    if x.shape != (rows, columns) or x.dtype != dtype or (columns > 1 and x.stride(1) != 1):
        raise ValueError(f"expected {rows} rows of {columns} {dtype}, got {tuple(x.shape)} of {x.dtype}")
    return x.data_ptr(), x.stride(0)


def _vector(x: Tensor, length: int, dtype: torch.dtype = torch.int64) -> int:
    if x.shape != (length,) or x.dtype != dtype or not x.is_contiguous():
        raise ValueError(f"expected {length} of {dtype}, got {tuple(x.shape)} of {x.dtype}")
    return x.data_ptr()


def _blocks(cache: LayerKVCache) -> tuple[int, int, int, int, int, int]:
    keys, size = cache.keys, cache.keys.element_size()
    values = keys if cache.spec.latent_size else cache.values
    return (
        keys.data_ptr(),
        values.data_ptr(),
        keys.stride(0) * size,
        keys.stride(1) * size,
        size,
        cache.spec.latent_size,
    )


def _head_values(spec: KVCacheSpec) -> tuple[int, int]:
    """The size of one head's keys, and of its values, in a block."""
    return spec.head_size * PANEL, 0 if spec.latent_size else cdiv(spec.head_size, PANEL) * PANEL * PANEL


@functools.cache
def _constant(value: float) -> Tensor:
    return torch.tensor([value])


class CpuKernels:
    dtype = torch.float32
    device = torch.device("cpu")
    graph_batch_sizes: tuple[int, ...] = ()
    block_size = PANEL

    def __init__(self, threads: int) -> None:
        self.name = f"cpu ({CPU_NAME}, {32 * LANES}-bit vectors, {threads} threads)"
        self._pool, self._half_pool, self._halved = Pool(threads), Pool(max(threads // 2, 1)), False
        self._arena = Arena()
        self._recording: list[Any] | None = None
        """Programs, with other work between them."""

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        *,
        small_batch: bool = False,
    ) -> Linear:
        return packing.pack(weight, bias, activation, small_batch, self._arena)

    def group_experts(self, layers: Sequence[Linear]) -> Sequence[Linear]:
        return layers

    def block_bytes(self, spec: KVCacheSpec) -> int:
        return (1 if spec.is_fp8 else 4) * spec.num_layers * spec.num_kv_heads * sum(_head_values(spec))

    def allocate_kv_cache(self, spec: KVCacheSpec, blocks: int) -> list[LayerKVCache]:
        # A block's layers lie together, so that the pages in use are as few as the blocks in use.
        memory = reserve(blocks * self.block_bytes(spec)).view(torch.uint8 if spec.is_fp8 else self.dtype)
        keys, values = memory.view(blocks, spec.num_layers, spec.num_kv_heads, -1).split_with_sizes(
            _head_values(spec), 3
        )
        keys = keys.unflatten(3, (spec.head_size, PANEL))
        return [LayerKVCache(keys[:, layer], values[:, layer], spec) for layer in range(spec.num_layers)]

    def allocate_activations(self, rows: int, width: int) -> Tensor:
        # Rows lie a little apart, or at widths like 1024 a column would fall into one set of the CPU cache.
        stride = (cdiv(width, 16) | 1) * 16
        return self._arena.take(rows * stride, self.dtype).view(rows, stride)[:, :width]

    def halve_threads(self, halved: bool) -> None:
        self._halved = halved

    def linear(self, x: Tensor, layer: Linear, out: Tensor, *, add: bool = False) -> None:
        assert isinstance(layer, packing.PackedLinear)
        rows, panels = x.shape[0], layer.offsets.shape[0] - 1
        most_tiles = max(_ROW_BLOCK_BYTES // (4 * layer.in_features * TILE_ROWS), 4)
        tiles = cdiv(max(rows, 1), TILE_ROWS)
        block_rows = cdiv(tiles, cdiv(tiles, most_tiles)) * TILE_ROWS
        product = linear.Product(
            *_matrix(x, rows, layer.in_features),
            rows,
            block_rows,
            layer.in_features,
            layer.weight.data_ptr(),
            layer.weight_type,
            layer.floor,
            layer.offsets.data_ptr(),
            panels,
            *((_NO_BIAS.data_ptr(), 0) if layer.bias is None else (layer.bias.data_ptr(), PANEL)),
            layer.activation,
            *_matrix(out, rows, layer.out_features),
            layer.out_features,
            add,
            (_NO_BIAS if layer.table is None else layer.table).data_ptr(),
            layer.group,
            layer.has_offsets,
            _NO_BIAS.data_ptr(),
        )
        self._launch(
            product,
            cdiv(rows, block_rows) * panels,
            (x, layer, out),
            linear.scratch_floats(layer.in_features, block_rows),
        )

    def grouped_linear(self, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
        one_by_one(self, x, layers, counts, out)

    def norm(self, x: Tensor, layer: Norm, out: Tensor, *, add: bool = False) -> None:
        rows, size = len(x), len(layer.weight)
        width = x.shape[1] // size * size
        operation = rowwise.Normalisation(
            *_matrix(x, rows, width),
            rows,
            width // size,
            size,
            _vector(layer.weight, size, self.dtype),
            0 if layer.bias is None else _vector(layer.bias, size, self.dtype),
            layer.bias is not None,
            _constant(layer.eps).data_ptr(),
            add,
            *_matrix(out, rows, width),
        )
        self._launch(operation, cdiv(rows, rowwise.ROWS_PER_TASK), (x, layer, out))

    def index_select(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        count, width = out.shape
        operation = rowwise.Selection(
            *_matrix(x, x.shape[0], width), _vector(rows, count), count, width, *_matrix(out, count, width)
        )
        self._launch(operation, cdiv(count, rowwise.ROWS_PER_TASK), (x, rows, out))

    def rotary_embedding(self, heads: Tensor, positions: Tensor, table: Tensor) -> None:
        (rows, width), head_size = heads.shape, table.shape[1]
        angles = _vector(table.view(-1), table.numel(), self.dtype)
        operation = rowwise.Rotation(
            *_matrix(heads, rows, width), rows, width, _vector(positions, rows), angles, head_size
        )
        self._launch(operation, cdiv(rows, rowwise.ROWS_PER_TASK), (heads, positions, table))

    def write_kv_cache(self, keys: Tensor, values: Tensor | None, slots: Tensor, cache: LayerKVCache) -> None:
        rows, (_, kv_heads, head_size, _) = keys.shape[0], cache.keys.shape
        operation = attention.CacheWrite(
            *_matrix(keys, rows, kv_heads * head_size),
            *_matrix(keys if values is None else values, rows, kv_heads * head_size),
            _vector(slots, rows),
            rows,
            PANEL,
            kv_heads,
            head_size,
            *_blocks(cache),
        )
        self._launch(operation, kv_heads * cdiv(rows, PANEL), (keys, values, slots, cache))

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
        rows, (_, kv_heads, head_size, _) = queries.shape[0], cache.keys.shape
        group = queries.shape[1] // (kv_heads * head_size)
        width = group * kv_heads * head_size
        # Tasks grow only while there are still enough of them to even out the threads' shares.
        task_rows = max(
            min(attention.QUERIES_PER_TASK // group, rows * kv_heads // (4 * self._pool.threads)), 1
        )
        sequences, blocks = attn_metadata.block_tables.shape
        operation = attention.Attention(
            *_matrix(queries, rows, width),
            rows,
            task_rows,
            group,
            head_size,
            *_blocks(cache),
            _vector(attn_metadata.seq_indices, rows),
            _vector(attn_metadata.kv_lens, rows),
            0 if attn_metadata.kv_starts is None else _vector(attn_metadata.kv_starts, rows),
            attn_metadata.kv_starts is not None,
            attn_metadata.sliding_window,
            _constant(scale or head_size**-0.5).data_ptr(),
            *_matrix(attn_metadata.block_tables, sequences, blocks, torch.int64),
            *_matrix(out, rows, group * kv_heads * (cache.spec.latent_size or head_size)),
        )
        scratch = attention.scratch_floats(task_rows * group, head_size, blocks)
        self._launch(
            operation, kv_heads * cdiv(rows, task_rows), (queries, cache, attn_metadata, out), scratch
        )

    def call_eagerly(self, work: Callable[[], None]) -> None:
        if self._recording is None:
            work()
        else:
            self._recording += [work, Program()]

    def capture(self, launch: Callable[[], None], *, as_graph: bool = False) -> Callable[[], None]:
        recorded = self._recording = [Program()]
        try:
            launch()
        finally:
            self._recording = None
        steps = [
            functools.partial(self._run, each, each.seal()) if isinstance(each, Program) else each
            for each in recorded
        ]

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def _launch(self, operation: Operation, tasks: int, owners: Any, scratch_floats: int = 0) -> None:
        program = self._recording[-1] if self._recording else Program()
        program.append(operation, tasks, owners, scratch_floats)
        if not self._recording:
            self._run(program, program.seal())

    def _run(self, program: Program, first_line: int) -> None:
        (self._half_pool if self._halved else self._pool).run(program, first_line)
