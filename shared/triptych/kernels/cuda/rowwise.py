"""Norms, rotary embedding and the cache write. Each reads its rows once, and computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

from triptych.kernels.cuda.pieces import Number, Pointer, narrow_fp8, padded
from triptych.kernels.interface import LayerKVCache, Norm

_VALUES_AT_ONCE = 2048


def _heads_at_once(size: int) -> int:
    return max(_VALUES_AT_ONCE // padded(size), 1)


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: Pointer,
    x_stride: Number,
    out: Pointer,
    out_stride: Number,
    weight: Pointer,
    bias: Pointer,
    epsilon: Number,
    count: Number,
    ADD: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    heads = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    rows, places, inside = heads // HEADS, heads % HEADS * SIZE + columns, (heads < count) & (columns < SIZE)
    values = tl.load(x + rows * x_stride + places, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + epsilon)
    values *= tl.load(weight + columns, columns < SIZE, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, columns < SIZE, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(out + rows * out_stride + places, inside, 0.0).to(tl.float32)
    tl.store(out + rows * out_stride + places, values, inside)


def norm(x: Tensor, layer: Norm, out: Tensor, add: bool) -> None:
    size = len(layer.weight)
    heads, height = x.shape[1] // size, _heads_at_once(size)
    operands = x, x.stride(0), out, out.stride(0), layer.weight, layer.bias, float(layer.eps)
    _norm[(triton.cdiv(len(x) * heads, height),)](
        *operands, len(x) * heads, add, heads, size, height, padded(size), num_warps=8
    )


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x: Pointer,
    stride: Number,
    positions: Pointer,
    table: Pointer,
    count: Number,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    heads = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    rows, inside = heads // HEADS, (heads < count) & (columns < HALF)
    angles = table + tl.load(positions + rows, heads < count, 0) * 2 * HALF + columns
    cos, sin = tl.load(angles, inside, 0.0).to(tl.float32), tl.load(angles + HALF, inside, 0.0).to(tl.float32)
    own = x + rows * stride + heads % HEADS * 2 * HALF + columns
    first, second = tl.load(own, inside, 0.0).to(tl.float32), tl.load(own + HALF, inside, 0.0).to(tl.float32)
    tl.store(own, first * cos - second * sin, inside)
    tl.store(own + HALF, second * cos + first * sin, inside)


def rotate(x: Tensor, positions: Tensor, table: Tensor) -> None:
    size = table.shape[1]
    heads, height = x.shape[1] // size, _heads_at_once(size)
    _rotate[(triton.cdiv(len(x) * heads, height),)](
        x, x.stride(0), positions, table, len(x) * heads, heads, size // 2, height, padded(size // 2)
    )


@triton.jit(do_not_specialize=["count"])
def _write(
    keys: Pointer,
    keys_stride: Number,
    values: Pointer,
    values_stride: Number,
    slots: Pointer,
    key_store: Pointer,
    value_store: Pointer,
    count: Number,
    IS_FP8: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    slot = tl.load(slots + rows, rows < count, -1)
    places, inside = slot * SIZE + columns, (slot >= 0) & (columns < SIZE)
    key = tl.load(keys + rows * keys_stride + columns, inside, 0.0)
    tl.store(key_store + places, narrow_fp8(key) if IS_FP8 else key, inside)
    if values is not None:
        value = tl.load(values + rows * values_stride + columns, inside, 0.0)
        tl.store(value_store + places, narrow_fp8(value) if IS_FP8 else value, inside)


def write_kv_cache(keys: Tensor, values: Tensor | None, slots: Tensor, cache: LayerKVCache) -> None:
    (rows, size), values_stride = keys.shape, 0 if values is None else values.stride(0)
    operands = keys, keys.stride(0), values, values_stride, slots, cache.keys, cache.values, rows
    height = _heads_at_once(size)
    _write[(triton.cdiv(rows, height),)](*operands, cache.spec.is_fp8, size, height, padded(size))
