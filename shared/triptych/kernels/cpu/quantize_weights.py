"""Rounds a weight into integer panels, as `integer_rounding.round_weight` does. A task is one panel."""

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
    emit_reduce,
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
from triptych.kernels.cpu.quantize_inputs import rotate_group
from triptych.kernels.cpu.target import LANES, NR
from triptych.kernels.integer_rounding import GROUP_SIZE, INT4_GROUP_SIZE, INT4_PEAK_CODES

_I16 = ir.IntType(16)
_INT8_BLOCK_BYTES = PanelLayout(8).block_bytes
_INT4_BLOCK_BYTES = PanelLayout(4).block_bytes


class QuantizeWeight(NamedTuple):
    """The operands of rounding rows of `width` elements into panels that hold zeros."""

    rows: IntPtr
    """[num_panels, NR] The address of each column's row."""
    is_bfloat16: int
    """1 for bfloat16, and 0 for float32."""
    width: int
    """A multiple of GROUP_SIZE."""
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


def _emit_int8_scale(builder: Any, group: Any) -> Any:
    return builder.fdiv(emit_largest(builder, emit_abs(builder, group)), F32(127))


def _emit_int4_scale(builder: Any, group: Any) -> Any:
    magnitude = emit_largest(builder, emit_abs(builder, group))
    highest = emit_reduce(builder, group, lambda a, b: emit_max(builder, a, b))
    is_peak_negative = builder.fcmp_ordered("<", highest, magnitude)
    peak = builder.select(is_peak_negative, builder.fneg(magnitude), magnitude)
    best_scale = peak
    best_fit = F32(0)
    for peak_code in INT4_PEAK_CODES:
        scaled = emit_times(builder, group, builder.fdiv(F32(peak_code), peak))
        codes, _ = emit_round(builder, _emit_clamp(builder, scaled, num_bits=4))
        correlation = emit_reduce(builder, builder.fmul(codes, group), builder.fadd)
        scale = builder.fdiv(correlation, emit_reduce(builder, builder.fmul(codes, codes), builder.fadd))
        fit = builder.fmul(scale, correlation)
        is_better = builder.fcmp_ordered(">", fit, best_fit)
        best_scale = builder.select(is_better, scale, best_scale)
        best_fit = builder.select(is_better, fit, best_fit)
    return best_scale


def _emit_bfloat16_bits(builder: Any, value: Any) -> Any:
    """Emits the nearest bfloat16 as the high half of an int32, with ties to even."""
    bits = builder.bitcast(value, I32)
    bias = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
    return builder.and_(builder.add(bits, bias), I32(-1 << 16))


def _make_write_column(layout: PanelLayout) -> Any:
    """Builds an intrinsic that rounds a group of weights, and stores it as one column of a block."""
    emit_scale = _emit_int8_scale if layout.num_bits == 8 else _emit_int4_scale
    num_steps = layout.num_steps

    @llvm_intrinsic
    def write_column(builder: Any, source: FloatPtr, block: BytePtr, column: int) -> None:
        group = emit_load_vector(builder, source, ir.VectorType(F32, layout.group_size))
        scale_bits = _emit_bfloat16_bits(builder, emit_scale(builder, group))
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
def _write_columns(op: QuantizeWeight, group: FloatPtr, panel: BytePtr, index: int, column: int) -> None:
    """Stores the `index`-th group of a column in its block, or in the two that 4-bit weights take."""
    if op.num_bits == 8:
        _write_int8_column(group, advance(panel, index * _INT8_BLOCK_BYTES), column)
        return
    for half in range(2):
        block = advance(panel, (2 * index + half) * _INT4_BLOCK_BYTES)
        _write_int4_column(advance(group, half * INT4_GROUP_SIZE), block, column)


@kernel
def run_quantize_weight(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `QuantizeWeight`, with GROUP_SIZE floats of scratch memory."""
    op = _read_quantize_weight(operands)
    element_size = 2 if op.is_bfloat16 else 4
    panel = advance(op.panels, task * op.panel_bytes)
    for column in range(NR):
        row = byte_ptr(op.rows[task * NR + column])
        for index in range(op.width // GROUP_SIZE):
            _load_group(advance(row, index * GROUP_SIZE * element_size), op.is_bfloat16, scratch)
            rotate_group(scratch, scratch)
            _write_columns(op, scratch, panel, index, column)
