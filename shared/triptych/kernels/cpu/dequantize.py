"""Dequantization of 4-bit and FP8 panels to float32, a few rows at a time.

A quantized panel holds float32 scales [num_groups, NR], then offsets of the same shape if the weight has any,
then the codes [k, NR]. A byte of 4-bit codes pairs a column (low half) with the column LANES further on.
"""

from typing import Any

from llvmlite import ir

from triptych.kernels.cpu.fp8 import load_fp8
from triptych.kernels.cpu.jit import I32, BytePtr, FloatPtr, advance, inlined, llvm_intrinsic, prefetch
from triptych.kernels.cpu.target import LANES, NR
from triptych.kernels.cpu.vectors import (
    F32_VECTOR,
    I32_VECTOR,
    Vector,
    emit_load_bytes,
    emit_splat,
    fma,
    i32_constant,
    load,
    store,
)

_TABLE_SIZE = 16
_PREFETCH_DISTANCE_BYTES = 2048


def _emit_permute(builder: Any, vector: Any, indices: Any) -> Any:
    """Emits vector[indices] one lane at a time, which LLVM combines into a single permute instruction."""
    result = F32_VECTOR(ir.Undefined)
    for lane in range(LANES):
        index = builder.extract_element(indices, I32(lane))
        result = builder.insert_element(result, builder.extract_element(vector, index), I32(lane))
    return result


@llvm_intrinsic
def _look_up(builder: Any, source: BytePtr, shift: int, table_low: Vector, table_high: Vector) -> Vector:
    """Returns the table's values for the 4-bit codes at bit `shift` of LANES bytes.

    With 8 lanes, the table's halves are `table_low` and `table_high`. With 16, `table_low` holds all of it.
    """
    code_pairs = builder.zext(emit_load_bytes(builder, source), I32_VECTOR)
    codes = builder.lshr(code_pairs, emit_splat(builder, builder.trunc(shift, I32)))
    indices = builder.and_(codes, i32_constant(LANES - 1))
    from_low = _emit_permute(builder, table_low, indices)
    if LANES == _TABLE_SIZE:
        return from_low
    from_high = _emit_permute(builder, table_high, indices)
    is_low = builder.icmp_signed("==", builder.and_(codes, i32_constant(8)), i32_constant(0))
    return builder.select(is_low, from_low, from_high)


@inlined
def dequantize_rows(
    codes: BytePtr,
    num_rows: int,
    table: FloatPtr,
    scales: FloatPtr,
    offsets: FloatPtr,
    out: FloatPtr,
    is_4bit: bool,
) -> None:
    """Dequantizes `num_rows` panel rows of one group to `out`. `scales` and `offsets` are [NR]."""
    table_low = load(table, 0)
    table_high = load(table, _TABLE_SIZE - LANES)
    for column in range(0, NR, 2 * LANES):
        left_scale = load(scales, column)
        right_scale = load(scales, column + LANES)
        left_offset = load(offsets, column)
        right_offset = load(offsets, column + LANES)
        for row in range(num_rows):
            index = row * NR + column
            source = advance(codes, index // 2 if is_4bit else index)
            if column == 0:
                prefetch(advance(source, _PREFETCH_DISTANCE_BYTES))
            if is_4bit:
                left = _look_up(source, 0, table_low, table_high)
                right = _look_up(source, 4, table_low, table_high)
            else:
                left = load_fp8(source)
                right = load_fp8(advance(source, LANES))
            store(out, index, fma(left, left_scale, left_offset))
            store(out, index + LANES, fma(right, right_scale, right_offset))
