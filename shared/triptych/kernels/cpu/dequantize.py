"""Dequantization of 4-bit and 8-bit panels to float32: a few rows at a time, or in registers for one token.

A quantized panel holds float32 scales [num_groups, NR], then offsets of the same shape if the weight has any,
then the codes [k, NR]. A byte of 4-bit codes pairs a column (low half) with the column LANES further on.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from triptych.kernels.cpu.fp8 import load_fp8
from triptych.kernels.cpu.jit import (
    I32,
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    ceil_div,
    inlined,
    kernel,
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
    splat,
    store,
)
from triptych.kernels.quantization import CodeType

_TABLE4 = int(CodeType.TABLE4)
_INT4 = int(CodeType.INT4)
_INT8 = int(CodeType.INT8)
_FP8 = int(CodeType.FP8)

TOKEN_PANELS = 4 * LANES // NR
"""The number of panels that `multiply_token` takes, which makes four vectors of sums."""
_THIRD_VECTOR_COLUMN = 2 * LANES % NR
_TABLE_SIZE = 16
_PREFETCH_DISTANCE_BYTES = 2048


class QuantizedPanel(NamedTuple):
    """The parts of one panel, and what its layer's panels have in common."""

    code_type: int
    codes: BytePtr
    table: FloatPtr
    """[16] The values of 4-bit codes."""
    scales: FloatPtr
    offsets: FloatPtr
    offsets_stride: int
    """The distance between two groups' offsets: NR, or 0 if `offsets` points at NR zeros."""
    group_size: int
    group_indices: IntPtr
    """[k] The group of each row, if `has_group_indices`. It spares a permuted copy of the inputs."""
    has_group_indices: int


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
    code_pairs = builder.sext(emit_load_bytes(builder, source), I32_VECTOR)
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
    source = advance(codes, index // 2 if code_type in (_TABLE4, _INT4) else index)
    if column == 0:
        prefetch(advance(source, _PREFETCH_DISTANCE_BYTES))
    # With 16 lanes a lookup is one instruction, which is faster than converting an integer.
    if code_type == _TABLE4 or (code_type == _INT4 and LANES == _TABLE_SIZE):
        return _look_up(source, 0, table_low, table_high), _look_up(source, 4, table_low, table_high)
    if code_type == _INT4:
        return _load_int4(source, 0), _load_int4(source, 4)
    if code_type == _INT8:
        return _load_int8(source), _load_int8(advance(source, LANES))
    return load_fp8(source), load_fp8(advance(source, LANES))


@inlined
def _load_factors(panel: QuantizedPanel, group: int, column: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Returns a group's scales and offsets at `column`, and then those LANES further on."""
    scales = advance(panel.scales, group * NR + column)
    offsets = advance(panel.offsets, group * panel.offsets_stride + column)
    return load(scales, 0), load(offsets, 0), load(scales, LANES), load(offsets, LANES)


@inlined
def _load_weights(
    panel: QuantizedPanel, row: int, column: int, table: Any, factors: Any, code_type: int
) -> tuple[Vector, Vector]:
    """Returns a row's weights at `column`, and those LANES further on."""
    left, right = _load_values(panel.codes, row, column, table[0], table[1], code_type)
    return fma(left, factors[0], factors[1]), fma(right, factors[2], factors[3])


@inlined
def _load_table(panel: QuantizedPanel) -> tuple[Vector, Vector]:
    return load(panel.table, 0), load(panel.table, _TABLE_SIZE - LANES)


@inlined
def _dequantize(panel: QuantizedPanel, k_start: int, k_end: int, out: FloatPtr, code_type: int) -> None:
    table = _load_table(panel)
    out = advance(out, -k_start * NR)
    if code_type in (_INT4, _INT8) and panel.has_group_indices:
        for row in range(k_start, k_end):
            for column in range(0, NR, 2 * LANES):
                factors = _load_factors(panel, panel.group_indices[row], column)
                left, right = _load_weights(panel, row, column, table, factors, code_type)
                store(out, row * NR + column, left)
                store(out, row * NR + column + LANES, right)
        return
    while k_start < k_end:
        group = k_start // panel.group_size
        group_end = min((group + 1) * panel.group_size, k_end)
        for column in range(0, NR, 2 * LANES):
            factors = _load_factors(panel, group, column)
            for row in range(k_start, group_end):
                left, right = _load_weights(panel, row, column, table, factors, code_type)
                store(out, row * NR + column, left)
                store(out, row * NR + column + LANES, right)
        k_start = group_end


@kernel
def dequantize(panel: QuantizedPanel, k_start: int, k_end: int, out: FloatPtr) -> None:
    """Writes the rows `k_start` to `k_end` of a panel to `out` as float32."""
    # With the type as a constant, each gets loops without branches.
    if panel.code_type == _INT4:
        _dequantize(panel, k_start, k_end, out, _INT4)
    elif panel.code_type == _INT8:
        _dequantize(panel, k_start, k_end, out, _INT8)
    elif panel.code_type == _TABLE4:
        _dequantize(panel, k_start, k_end, out, _TABLE4)
    else:
        _dequantize(panel, k_start, k_end, out, _FP8)


@inlined
def _add_row(
    panels: Any, row: int, factors: Any, x: FloatPtr, table: Any, sums: Any, code_type: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Returns `sums` plus x[row] times four vectors of a row's weights."""
    value = splat(x[row])
    first, second = _load_weights(panels[0], row, 0, table, factors[0], code_type)
    third, fourth = _load_weights(panels[1], row, _THIRD_VECTOR_COLUMN, table, factors[1], code_type)
    return (
        fma(value, first, sums[0]),
        fma(value, second, sums[1]),
        fma(value, third, sums[2]),
        fma(value, fourth, sums[3]),
    )


@inlined
def _load_row_factors(panels: Any, group: int) -> Any:
    return _load_factors(panels[0], group, 0), _load_factors(panels[1], group, _THIRD_VECTOR_COLUMN)


@inlined
def _multiply_token(panels: Any, k: int, x: FloatPtr, acc: FloatPtr, code_type: int) -> None:
    panel = panels[0]
    table = _load_table(panel)
    zero = splat(0.0)
    sums = (zero, zero, zero, zero)
    if code_type in (_INT4, _INT8) and panel.has_group_indices:
        for row in range(k):
            factors = _load_row_factors(panels, panel.group_indices[row])
            sums = _add_row(panels, row, factors, x, table, sums, code_type)
    else:
        for group in range(ceil_div(k, panel.group_size)):
            factors = _load_row_factors(panels, group)
            for row in range(group * panel.group_size, min((group + 1) * panel.group_size, k)):
                sums = _add_row(panels, row, factors, x, table, sums, code_type)
    for index in range(4):
        store(acc, index * LANES, sums[index])


@kernel
def multiply_token(first: QuantizedPanel, last: QuantizedPanel, k: int, x: FloatPtr, acc: FloatPtr) -> None:
    """Writes x[:k] times each of TOKEN_PANELS panels to `acc`, with the microkernel's bits.

    One token's sums wait on each other, and dequantizing in the same loop fills that time.
    """
    if first.code_type == _INT4:
        _multiply_token((first, last), k, x, acc, _INT4)
    elif first.code_type == _INT8:
        _multiply_token((first, last), k, x, acc, _INT8)
    elif first.code_type == _TABLE4:
        _multiply_token((first, last), k, x, acc, _TABLE4)
    else:
        _multiply_token((first, last), k, x, acc, _FP8)
