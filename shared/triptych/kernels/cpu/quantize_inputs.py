"""Rounds a GEMM's inputs to 8 bits, as `integer_rounding.round_inputs` does.

Each group of GROUP_SIZE inputs becomes a *record*: its int8 codes, then four floats, which are its scale and
the sums of the rounded inputs in its first half, in its second half and in both. A task is TOKENS_PER_TASK
tokens.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from triptych.kernels.cpu.groups import (
    GROUP,
    emit_abs,
    emit_halves,
    emit_largest,
    emit_load_vector,
    emit_max,
    emit_reduce,
    emit_rotate,
    emit_round,
    emit_shuffle,
    emit_store_vector,
    emit_times,
)
from triptych.kernels.cpu.jit import (
    F32,
    I8,
    I64,
    FloatPtr,
    IntPtr,
    advance,
    float_ptr,
    inlined,
    int_ptr,
    kernel,
    llvm_intrinsic,
    operands_reader,
)
from triptych.kernels.cpu.per_token import token_range
from triptych.kernels.cpu.target import LANES
from triptych.kernels.cpu.vectors import load, store
from triptych.kernels.integer_rounding import GROUP_SIZE

# The places of a record's floats.
SCALE = GROUP_SIZE // 4
HALF_SUMS = SCALE + 1
SUM = SCALE + 3
RECORD_FLOATS = SCALE + 4


class QuantizeInputs(NamedTuple):
    """The operands of rounding x[num_tokens, width] into records. Strides count floats."""

    x: FloatPtr
    x_stride: int
    num_tokens: int
    width: int
    rotate: int
    input_scales: int
    """The address of the factors on a token's inputs, or 0 if they have none."""
    num_experts: int
    """If not 0, `input_scales` is that of an array with an address for each expert, and rows are sorted."""
    tokens_per_expert: IntPtr
    records: FloatPtr
    records_stride: int


_read_quantize_inputs = operands_reader(QuantizeInputs)


@llvm_intrinsic
def rotate_group(builder: Any, source: FloatPtr, target: FloatPtr) -> None:
    """Writes the Hadamard transform of GROUP_SIZE floats to `target`, which may be `source`."""
    emit_store_vector(builder, target, emit_rotate(builder, emit_load_vector(builder, source, GROUP)))


@llvm_intrinsic
def _write_record(builder: Any, source: FloatPtr, record: FloatPtr) -> None:
    group = emit_load_vector(builder, source, GROUP)
    neighbours = emit_shuffle(builder, group, [index ^ 1 for index in range(GROUP_SIZE)])
    pair_sums = builder.fadd(group, neighbours)
    largest = emit_largest(builder, emit_max(builder, emit_abs(builder, pair_sums), emit_abs(builder, group)))
    codes, code_bits = emit_round(builder, emit_times(builder, group, builder.fdiv(F32(127), largest)))
    emit_store_vector(builder, record, builder.trunc(code_bits, ir.VectorType(I8, GROUP_SIZE)))

    # An input that is not finite makes a sum NaN, and through it the token's outputs.
    scale = builder.fmul(largest, F32(1 / 127))
    first, second = (emit_reduce(builder, half, builder.fadd) for half in emit_halves(builder, codes))
    sums = {HALF_SUMS: first, HALF_SUMS + 1: second, SUM: builder.fadd(first, second)}
    builder.store(scale, builder.gep(record, [I64(SCALE)]))
    for index, total in sums.items():
        builder.store(builder.fmul(total, scale), builder.gep(record, [I64(index)]))


@inlined
def _input_scales(op: QuantizeInputs, token: int) -> int:
    """Returns the address of the factors on a token's inputs, or 0."""
    end = 0
    for expert in range(op.num_experts):
        end += op.tokens_per_expert[expert]
        if token < end:
            return int_ptr(op.input_scales)[expert]  # type: ignore[no-any-return]
    return op.input_scales


@inlined
def scale_group(source: FloatPtr, scales: FloatPtr, target: FloatPtr) -> None:
    """Writes the products of GROUP_SIZE floats and as many `scales` to `target`, which may be `source`."""
    for index in range(0, GROUP_SIZE, LANES):
        store(target, index, load(source, index) * load(scales, index))


@kernel
def run_quantize_inputs(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `QuantizeInputs`, with GROUP_SIZE floats of scratch memory."""
    op = _read_quantize_inputs(operands)
    start, end = token_range(task, op.num_tokens)
    for token in range(start, end):
        record = advance(op.records, token * op.records_stride)
        scales = _input_scales(op, token)
        for column in range(0, op.width, GROUP_SIZE):
            group = advance(op.x, token * op.x_stride + column)
            if column + GROUP_SIZE > op.width:
                for index in range(GROUP_SIZE):
                    scratch[index] = group[index] if column + index < op.width else 0
                group = scratch
            if scales:
                scale_group(group, advance(float_ptr(scales), column), scratch)
                group = scratch
            if op.rotate:
                rotate_group(group, scratch)
                group = scratch
            _write_record(group, record)
            record = advance(record, RECORD_FLOATS)
