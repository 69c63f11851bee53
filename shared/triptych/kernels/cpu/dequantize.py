"""Dequantization of 4-bit and 8-bit panels to float32, a few rows at a time.

A quantized panel holds float32 scales [num_groups, NR], then offsets of the same shape if the weight has any,
then the codes [k, NR]. A byte of 4-bit codes pairs a column (low half) with the column LANES further on.
"""

from typing import Any

from llvmlite import ir

from triptych.kernels.cpu.fp8 import load_fp8
from triptych.kernels.cpu.jit import (
    I32,
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    inlined,
    llvm_intrinsic,
    prefetch,
)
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
from triptych.kernels.quantization import CodeType

TABLE4 = int(CodeType.TABLE4)
INT4 = int(CodeType.INT4)
INT8 = int(CodeType.INT8)
FP8 = int(CodeType.FP8)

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


@llvm_intrinsic
def _load_int4(builder: Any, source: BytePtr, shift: int) -> Vector:
    """Returns the signed 4-bit integers at bit `shift` of LANES bytes."""
    code_pairs = builder.zext(emit_load_bytes(builder, source), I32_VECTOR)
    to_top = builder.sub(I32(28), builder.trunc(shift, I32))
    codes = builder.ashr(builder.shl(code_pairs, emit_splat(builder, to_top)), i32_constant(28))
    return builder.sitofp(codes, F32_VECTOR)


@llvm_intrinsic
def _load_int8(builder: Any, source: BytePtr) -> Vector:
    """Returns LANES signed bytes."""
    return builder.sitofp(builder.sext(emit_load_bytes(builder, source), I32_VECTOR), F32_VECTOR)


@inlined
def _load_values(
    codes: BytePtr, row: int, column: int, table_low: Vector, table_high: Vector, code_type: int
) -> tuple[Vector, Vector]:
    """Returns the values of a panel row's codes at `column`, and of those LANES further on."""
    index = row * NR + column
    source = advance(codes, index // 2 if code_type in (TABLE4, INT4) else index)
    if column == 0:
        prefetch(advance(source, _PREFETCH_DISTANCE_BYTES))
    # With 16 lanes a lookup is one instruction, which is faster than converting an integer.
    if code_type == TABLE4 or (code_type == INT4 and LANES == _TABLE_SIZE):
        return _look_up(source, 0, table_low, table_high), _look_up(source, 4, table_low, table_high)
    if code_type == INT4:
        return _load_int4(source, 0), _load_int4(source, 4)
    if code_type == INT8:
        return _load_int8(source), _load_int8(advance(source, LANES))
    return load_fp8(source), load_fp8(advance(source, LANES))


@inlined
def dequantize_rows(
    codes: BytePtr,
    num_rows: int,
    table: FloatPtr,
    scales: FloatPtr,
    offsets: FloatPtr,
    out: FloatPtr,
    code_type: int,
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
            left, right = _load_values(codes, row, column, table_low, table_high, code_type)
            store(out, row * NR + column, fma(left, left_scale, left_offset))
            store(out, row * NR + column + LANES, fma(right, right_scale, right_offset))


@inlined
def dequantize_reordered_rows(
    codes: BytePtr,
    num_rows: int,
    group_indices: IntPtr,
    table: FloatPtr,
    scales: FloatPtr,
    offsets: FloatPtr,
    offsets_stride: int,
    out: FloatPtr,
    code_type: int,
) -> None:
    """Dequantizes `num_rows` panel rows to `out`, each with the factors of its own group.

    Looking those up spares activation order a permuted copy of the inputs. `scales` is [num_groups, NR].
    """
    table_low = load(table, 0)
    table_high = load(table, _TABLE_SIZE - LANES)
    for row in range(num_rows):
        row_scales = advance(scales, group_indices[row] * NR)
        row_offsets = advance(offsets, group_indices[row] * offsets_stride)
        row_out = advance(out, row * NR)
        for column in range(0, NR, 2 * LANES):
            left, right = _load_values(codes, row, column, table_low, table_high, code_type)
            store(row_out, column, fma(left, load(row_scales, column), load(row_offsets, column)))
            other = column + LANES
            store(row_out, other, fma(right, load(row_scales, other), load(row_offsets, other)))
