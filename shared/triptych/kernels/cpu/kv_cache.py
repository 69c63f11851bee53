"""The layout of the KV cache's blocks, and the kernel that writes them.

A block holds NR positions. For one KV head, its keys are stored as [head_size, position], and its values as
[slice, position, NR], where a *slice* is NR of the head's dimensions. Both are runs of NR x NR *squares*,
whose rows are summed over in attention's products.

- In bfloat16, each 32 bits pair a column with the one LANES further on, as in a panel of weights.
- In the integer formats, adjacent elements pair a row with the one LANES further on, since a lane multiplies
  two at once. The values are followed by a float32 scale for each key, and then one for each value.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.cpu.fp8 import store_fp8
from triptych.kernels.cpu.jit import (
    I64,
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    as_bytes,
    as_floats,
    byte_ptr,
    ceil_div,
    float_ptr,
    inlined,
    kernel,
    llvm_intrinsic,
    operands_reader,
    prefetch,
    standalone,
)
from triptych.kernels.cpu.target import CACHE_LINE_BYTES, CAN_UPCAST_FLOAT16, LANES, NR
from triptych.kernels.cpu.vectors import (
    F16_VECTOR,
    I32_VECTOR,
    ROUNDING_MAGIC,
    Vector,
    emit_fma,
    emit_round_to_bfloat16,
    f32_constant,
    first_lane,
    fma,
    masked_load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    splat,
)

BLOCK_SIZE = NR
PAIRED_ROWS = 2 * LANES
"""The number of rows, or in bfloat16 of columns, within which elements are paired."""

# The formats of a cache. The integer ones come last.
FLOAT32, FLOAT16, BFLOAT16, FP8, INT16, INT8 = range(6)
_ELEMENT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.int16, torch.int8)
ELEMENT_SIZES = tuple(each.itemsize for each in _ELEMENT_TYPES)
"""The bytes of an element, by format."""

INT16_LENGTH = 32767.0
"""The length to which a query or an int16 key is scaled. Their dot product then fits an int32."""
MAX_INT16_VALUE = 511.0
"""The magnitude of the largest int16 value. It leaves room in an int32 for sums of weighted values."""

_PREFETCH_TOKENS = 8
_MAX_INT8 = 127.0
_MAX_FLOAT16 = 65504.0
_MIN_SCALE = 1e-15
"""Keeps the reciprocal of a scale finite, and the product of two scales normal."""
_FORMATS = {
    "auto": FLOAT32,
    "float32": FLOAT32,
    # Without an instruction that upcasts float16, bfloat16 stands in for it.
    "float16": FLOAT16 if CAN_UPCAST_FLOAT16 else BFLOAT16,
    "bfloat16": BFLOAT16,
    "fp8": FP8,
    "int16": INT16,
    "int8": INT8,
}


class HeadLayout(NamedTuple):
    """What a block holds for one layer's KV head."""

    cache_format: int
    key_numel: int
    value_numel: int

    @property
    def element_type(self) -> torch.dtype:
        return _ELEMENT_TYPES[self.cache_format]

    @property
    def is_integer(self) -> bool:
        return self.cache_format >= INT16

    @property
    def scales_offset(self) -> int:
        """The bytes that the keys and values take."""
        return (self.key_numel + self.value_numel) * self.element_type.itemsize

    @property
    def num_bytes(self) -> int:
        return self.scales_offset + (2 * BLOCK_SIZE * 4 if self.is_integer else 0)


@functools.cache
def head_layout(dtype: str, head_size: int, *, has_values: bool) -> HeadLayout:
    """Returns the layout of a cache with a `KVCacheSpec`'s dtype. With MLA there are no values."""
    cache_format = _FORMATS[dtype]
    key_rows = head_size
    if cache_format >= INT16:
        if not has_values:
            raise ValueError(f"MLA's cache cannot be {dtype}")
        key_rows = cdiv(head_size, PAIRED_ROWS) * PAIRED_ROWS
    value_rows = cdiv(head_size, NR) * NR if has_values else 0
    return HeadLayout(cache_format, key_rows * BLOCK_SIZE, value_rows * BLOCK_SIZE)


class KVCacheWrite(NamedTuple):
    """The operands of `Kernels.write_kv_cache`. The strides of `keys` and `values` count floats."""

    keys: FloatPtr
    key_stride: int
    values: FloatPtr
    value_stride: int
    slot_mapping: IntPtr
    num_tokens: int
    head_size: int
    latent_size: int
    cache_address: int
    cache_format: int
    block_stride_bytes: int
    head_stride_bytes: int
    values_offset: int
    """The bytes from a head's keys to its values. With MLA it is 0, since the keys are also the values."""
    scales_offset: int
    """The bytes from a head's keys to the end of its values, where any scales are."""


_read_kv_cache_write = operands_reader(KVCacheWrite)


def _emit_codes(builder: Any, cache_format: int, vector: Any) -> Any:
    """Emits a vector's conversion to the elements of a format, rounding to nearest even."""
    if cache_format == FLOAT32:
        return vector
    if cache_format == FLOAT16 and CAN_UPCAST_FLOAT16:
        return builder.fptrunc(vector, F16_VECTOR)
    if cache_format < INT16:
        return emit_round_to_bfloat16(builder, vector)
    rounded = emit_fma(builder, vector, f32_constant(1.0), f32_constant(ROUNDING_MAGIC))
    codes = builder.bitcast(rounded, I32_VECTOR)
    return builder.trunc(codes, ir.VectorType(ir.IntType(8 * ELEMENT_SIZES[cache_format]), LANES))


@llvm_intrinsic
def _store_strided(
    builder: Any, cache_format: int, target: BytePtr, index: int, stride: int, count: int, vector: Vector
) -> None:
    """Converts the first `count` lanes, and stores them `stride` elements apart from element `index` on."""
    done = builder.append_basic_block("done")
    switch = builder.switch(cache_format, done)
    for each_format in (FLOAT32, FLOAT16, BFLOAT16, INT16, INT8):
        case = builder.append_basic_block(f"format{each_format}")
        switch.add_case(I64(each_format), case)
        builder.position_at_end(case)
        codes = _emit_codes(builder, each_format, vector)
        first = builder.gep(builder.bitcast(target, codes.type.element.as_pointer()), [index])
        with builder.if_then(builder.icmp_signed("==", stride, I64(1))):
            # Only values are adjacent, and their rows are padded.
            builder.store(codes, builder.bitcast(first, codes.type.as_pointer()), align=1)
            builder.branch(done)
        for lane in range(LANES):
            with builder.if_then(builder.icmp_signed("<=", count, I64(lane)), likely=False):
                builder.branch(done)
            element = builder.gep(first, [builder.mul(stride, I64(lane))])
            builder.store(builder.extract_element(codes, I64(lane)), element)
        builder.branch(done)
    builder.position_at_end(done)


@kernel
def integer_scale(row: FloatPtr, size: int, max_code: float) -> float:
    """Returns the scale at which a row's largest magnitude is `max_code`, or for 0 its length INT16_LENGTH.

    It is NaN if the row has a NaN.
    """
    squares = splat(0.0)
    max_square = splat(0.0)
    for index in range(0, size, LANES):
        x = masked_load(row, index, size)
        squares = fma(x, x, squares)
        max_square = maximum(max_square, x * x)
    squared_length = first_lane(reduce_sum(squares))
    if max_code and not math.isnan(squared_length):
        return math.sqrt(first_lane(reduce_max(max_square))) / max_code + _MIN_SCALE
    return math.sqrt(squared_length) / INT16_LENGTH + _MIN_SCALE


@inlined
def _element_index(cache_format: int, row: int, column: int) -> int:
    """Returns the index of an element in a run of squares. `column` is below NR."""
    if cache_format >= INT16:
        pair_row = row // PAIRED_ROWS * LANES + row % LANES
        return 2 * (pair_row * NR + column) + row // LANES % 2
    if cache_format == BFLOAT16:
        column = column // PAIRED_ROWS * PAIRED_ROWS + column % LANES * 2 + column // LANES % 2
    return row * NR + column


@inlined
def _write_row(
    cache_format: int, row: FloatPtr, size: int, target: BytePtr, position: int, is_key: bool, scale: FloatPtr
) -> None:
    """Stores one token's key or value in a block. In an integer format, its scale goes to `scale`."""
    if cache_format == FLOAT32 and is_key:
        for dim in range(size):
            as_floats(target)[dim * NR + position] = row[dim]
        return
    factor = splat(1.0)
    if cache_format >= INT16:
        max_int16 = 0.0 if is_key else MAX_INT16_VALUE
        scale[0] = integer_scale(row, size, _MAX_INT8 if cache_format == INT8 else max_int16)
        factor = factor / splat(scale[0])
    stride = _element_index(cache_format, int(is_key), int(not is_key))
    for dim in range(0, size, LANES):
        if is_key:
            index = _element_index(cache_format, dim, position)
        else:
            index = _element_index(cache_format, dim // NR * BLOCK_SIZE + position, dim % NR)
        if cache_format == FP8:
            for lane in range(min(LANES, size - dim)):
                store_fp8(advance(target, index + lane * stride), row[dim + lane])
            continue
        vector = masked_load(row, dim, size) * factor
        if cache_format == FLOAT16:
            vector = minimum(splat(_MAX_FLOAT16), maximum(splat(-_MAX_FLOAT16), vector))
        _store_strided(cache_format, target, index, stride, size - dim, vector)


@inlined
def _prefetch_range(start: BytePtr, num_bytes: int) -> None:
    for offset in range(0, num_bytes, CACHE_LINE_BYTES):
        prefetch(advance(start, offset))


@inlined
def _prefetch_token(op: KVCacheWrite, token: int, kv_head: int) -> None:
    """Prefetches a token's key and value, and where they go. All are too far apart for the CPU to guess."""
    head_start = kv_head * op.head_size
    _prefetch_range(as_bytes(advance(op.keys, token * op.key_stride + head_start)), 4 * op.head_size)
    _prefetch_range(as_bytes(advance(op.values, token * op.value_stride + head_start)), 4 * op.head_size)
    block_id, position = divmod(op.slot_mapping[token], BLOCK_SIZE)
    head = byte_ptr(op.cache_address + block_id * op.block_stride_bytes + kv_head * op.head_stride_bytes)
    element_size = ELEMENT_SIZES[op.cache_format]
    value_index = _element_index(op.cache_format, position, 0)
    _prefetch_range(advance(head, op.values_offset + value_index * element_size), 4 * min(op.head_size, NR))
    if position == 0:
        _prefetch_range(head, op.values_offset)


@standalone
def run_kv_cache_write(operands: IntPtr, task: int) -> None:
    """Computes one task of a `KVCacheWrite`: one KV head of BLOCK_SIZE tokens."""
    op = _read_kv_cache_write(operands)
    kv_head, index = divmod(task, ceil_div(op.num_tokens, BLOCK_SIZE))
    for token in range(index * BLOCK_SIZE, min((index + 1) * BLOCK_SIZE, op.num_tokens)):
        if token + _PREFETCH_TOKENS < op.num_tokens:
            _prefetch_token(op, token + _PREFETCH_TOKENS, kv_head)
        block_id, position = divmod(op.slot_mapping[token], BLOCK_SIZE)
        head = op.cache_address + block_id * op.block_stride_bytes + kv_head * op.head_stride_bytes
        scales = advance(float_ptr(head + op.scales_offset), position)
        key = advance(op.keys, token * op.key_stride + kv_head * op.head_size)
        _write_row(op.cache_format, key, op.head_size, byte_ptr(head), position, is_key=True, scale=scales)
        if not op.latent_size:
            value = advance(op.values, token * op.value_stride + kv_head * op.head_size)
            values = byte_ptr(head + op.values_offset)
            scale = advance(scales, BLOCK_SIZE)
            _write_row(op.cache_format, value, op.head_size, values, position, is_key=False, scale=scale)
