"""Rounds a weight into integer panels, as `integer_rounding.round_weight` does. A task is one panel."""

from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from triptych.kernels.cpu.groups import (
    GROUP,
    constant_like,
    emit_abs,
    emit_largest,
    emit_load_vector,
    emit_max,
    emit_min,
    emit_reduce_each,
    emit_round,
    emit_store_vector,
    emit_times,
)
from triptych.kernels.cpu.integer_microkernel import PanelLayout
from triptych.kernels.cpu.jit import (
    F32,
    I8,
    I32,
    I64,
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    byte_ptr,
    inlined,
    kernel,
    llvm_intrinsic,
    operands_reader,
)
from triptych.kernels.cpu.quantize_inputs import rotate_group, scale_group
from triptych.kernels.cpu.target import LANES, NR
from triptych.kernels.integer_rounding import GROUP_SIZE, INT4_GROUP_SIZE, INT4_PEAK_CODES, MIN_MAGNITUDE

_I16 = ir.IntType(16)
_INT8_BLOCK_BYTES = PanelLayout(8).block_bytes
_INT4_BLOCK_BYTES = PanelLayout(4).block_bytes
_NUM_COLUMNS = 4
"""The columns that are rounded together. The search for one 4-bit scale alone mostly waits for its sums."""
_SCALES = _NUM_COLUMNS * GROUP_SIZE
"""The place of the scales in scratch memory, after a group of each of those columns."""
_NUM_INT4_GROUPS = _SCALES // INT4_GROUP_SIZE
QUANTIZE_SCRATCH_FLOATS = _SCALES + _NUM_INT4_GROUPS


class QuantizeWeight(NamedTuple):
    """The operands of rounding rows of `width` elements into panels that hold zeros."""

    rows: IntPtr
    """[num_panels, NR] The address of each column's row."""
    is_bfloat16: int
    """1 for bfloat16, and 0 for float32."""
    width: int
    """A multiple of GROUP_SIZE."""
    column_scales: FloatPtr
    """[width] The factor on each element of a row."""
    num_bits: int
    panels: BytePtr
    panel_bytes: int


_read_quantize_weight = operands_reader(QuantizeWeight)


@llvm_intrinsic
def _load_group(builder: Any, source: BytePtr, is_bfloat16: int, target: FloatPtr) -> None:
    with builder.if_else(builder.trunc(is_bfloat16, ir.IntType(1))) as (from_bfloat16, from_float32):
        with from_bfloat16:
            halves = emit_load_vector(builder, source, ir.VectorType(_I16, GROUP_SIZE))
            words = builder.zext(halves, ir.VectorType(I32, GROUP_SIZE))
            emit_store_vector(builder, target, builder.shl(words, constant_like(words, 16)))
        with from_float32:
            emit_store_vector(builder, target, emit_load_vector(builder, source, GROUP))


def _emit_clamp(builder: Any, values: Any, num_bits: int) -> Any:
    """Emits `values`, limited to the range of signed codes."""
    limit = 1 << num_bits - 1
    above_lowest = emit_max(builder, values, constant_like(values, -limit))
    return emit_min(builder, above_lowest, constant_like(values, limit - 1))


@llvm_intrinsic
def _int8_scale(builder: Any, source: FloatPtr) -> float:
    group = emit_load_vector(builder, source, GROUP)
    return builder.fdiv(emit_largest(builder, emit_abs(builder, group)), F32(127))  # type: ignore[no-any-return]


@llvm_intrinsic
def _find_int4_scales(builder: Any, source: FloatPtr, scales: FloatPtr) -> None:
    """Writes the scale of each of _NUM_INT4_GROUPS consecutive groups."""
    starts = [builder.gep(source, [I64(index * INT4_GROUP_SIZE)]) for index in range(_NUM_INT4_GROUPS)]
    groups = [emit_load_vector(builder, start, ir.VectorType(F32, INT4_GROUP_SIZE)) for start in starts]
    maximum = partial(emit_max, builder)
    largest = emit_reduce_each(builder, [emit_abs(builder, group) for group in groups], maximum)
    magnitudes = maximum(constant_like(largest, MIN_MAGNITUDE), largest)
    is_peak_negative = builder.fcmp_ordered("<", emit_reduce_each(builder, groups, maximum), magnitudes)
    peaks = builder.select(is_peak_negative, builder.fneg(magnitudes), magnitudes)
    best_scales = peaks
    best_fits = constant_like(peaks, 0.0)
    for peak_code in INT4_PEAK_CODES:
        factors = builder.fdiv(constant_like(peaks, peak_code), peaks)
        products = []
        squares = []
        for index, group in enumerate(groups):
            scaled = emit_times(builder, group, builder.extract_element(factors, I32(index)))
            codes, _ = emit_round(builder, _emit_clamp(builder, scaled, num_bits=4))
            products.append(builder.fmul(codes, group))
            squares.append(builder.fmul(codes, codes))
        correlations = emit_reduce_each(builder, products, builder.fadd)
        candidates = builder.fdiv(correlations, emit_reduce_each(builder, squares, builder.fadd))
        fits = builder.fmul(candidates, correlations)
        is_better = builder.fcmp_ordered(">", fits, best_fits)
        best_scales = builder.select(is_better, candidates, best_scales)
        best_fits = builder.select(is_better, fits, best_fits)
    emit_store_vector(builder, scales, best_scales)


def _emit_bfloat16_bits(builder: Any, value: Any) -> Any:
    """Emits the nearest bfloat16 as the high half of an int32, with ties to even."""
    bits = builder.bitcast(value, I32)
    bias = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
    return builder.and_(builder.add(bits, bias), I32(-1 << 16))


def _make_write_column(layout: PanelLayout) -> Any:
    """Builds an intrinsic that rounds a group of weights, and stores it as one column of a block."""
    num_steps = layout.num_steps

    @llvm_intrinsic
    def write_column(builder: Any, source: FloatPtr, exact_scale: float, block: BytePtr, column: int) -> None:
        group = emit_load_vector(builder, source, ir.VectorType(F32, layout.group_size))
        scale_bits = _emit_bfloat16_bits(builder, exact_scale)
        scaled = emit_times(builder, group, builder.fdiv(F32(1), builder.bitcast(scale_bits, F32)))
        _, code_bits = emit_round(builder, _emit_clamp(builder, scaled, layout.num_bits))
        unsigned = builder.add(code_bits, constant_like(code_bits, 1 << layout.num_bits - 1))
        codes = builder.trunc(unsigned, ir.VectorType(I8, layout.group_size))
        words = builder.bitcast(codes, ir.VectorType(I32, num_steps))

        # Scales, and 4-bit codes, share a lane with those of the column LANES further on.
        vector = builder.udiv(column, I64(LANES))
        half = builder.and_(vector, I64(1))
        first_lane = builder.mul(builder.lshr(vector, I64(1)), I64(LANES))
        shared_lane = builder.add(first_lane, builder.urem(column, I64(LANES)))
        scale_index = builder.add(builder.shl(shared_lane, I64(1)), half)
        scale = builder.trunc(builder.lshr(scale_bits, I32(16)), _I16)
        builder.store(scale, builder.gep(builder.bitcast(block, _I16.as_pointer()), [scale_index]))
        for step in range(num_steps):
            step_codes = builder.gep(block, [I64(layout.header_bytes + step * layout.step_bytes)])
            lanes = builder.bitcast(step_codes, I32.as_pointer())
            word = builder.extract_element(words, I32(step))
            if layout.num_bits == 8:
                builder.store(word, builder.gep(lanes, [column]))
            else:
                target = builder.gep(lanes, [shared_lane])
                shifted = builder.shl(word, builder.trunc(builder.shl(half, I64(2)), I32))
                builder.store(builder.or_(builder.load(target), shifted), target)

    return write_column


_write_int8_column = _make_write_column(PanelLayout(8))
_write_int4_column = _make_write_column(PanelLayout(4))


@inlined
def _write_columns(op: QuantizeWeight, groups: FloatPtr, panel: BytePtr, index: int, first: int) -> None:
    """Stores the `index`-th group of _NUM_COLUMNS columns in its block, or in the two that 4 bits take."""
    if op.num_bits == 8:
        for column in range(_NUM_COLUMNS):
            group = advance(groups, column * GROUP_SIZE)
            _write_int8_column(
                group, _int8_scale(group), advance(panel, index * _INT8_BLOCK_BYTES), first + column
            )
        return
    scales = advance(groups, _SCALES)
    _find_int4_scales(groups, scales)
    for group_index in range(_NUM_INT4_GROUPS):
        column, half = divmod(group_index, 2)
        block = advance(panel, (2 * index + half) * _INT4_BLOCK_BYTES)
        group = advance(groups, group_index * INT4_GROUP_SIZE)
        _write_int4_column(group, scales[group_index], block, first + column)


@kernel
def run_quantize_weight(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `QuantizeWeight`, with QUANTIZE_SCRATCH_FLOATS of scratch memory."""
    op = _read_quantize_weight(operands)
    element_size = 2 if op.is_bfloat16 else 4
    panel = advance(op.panels, task * op.panel_bytes)
    for first in range(0, NR, _NUM_COLUMNS):
        for index in range(op.width // GROUP_SIZE):
            for column in range(_NUM_COLUMNS):
                row = byte_ptr(op.rows[task * NR + first + column])
                group = advance(scratch, column * GROUP_SIZE)
                _load_group(advance(row, index * GROUP_SIZE * element_size), op.is_bfloat16, group)
                scale_group(group, advance(op.column_scales, index * GROUP_SIZE), group)
                rotate_group(group, group)
            _write_columns(op, scratch, panel, index, first)
