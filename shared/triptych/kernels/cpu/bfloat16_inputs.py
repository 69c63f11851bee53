"""Rounds a GEMM's inputs to bfloat16, for a CPU that multiplies those. A task is TOKENS_PER_TASK tokens."""

from typing import Any, NamedTuple

from triptych.kernels.cpu.groups import emit_store_vector
from triptych.kernels.cpu.jit import FloatPtr, IntPtr, advance, kernel, llvm_intrinsic, operands_reader
from triptych.kernels.cpu.per_token import token_range
from triptych.kernels.cpu.target import LANES
from triptych.kernels.cpu.vectors import Vector, emit_round_to_bfloat16, masked_load


class RoundInputs(NamedTuple):
    """The operands of rounding x[num_tokens, width]. Strides count floats, and `out` has whole vectors."""

    x: FloatPtr
    x_stride: int
    num_tokens: int
    width: int
    out: FloatPtr
    out_stride: int


_read_round_inputs = operands_reader(RoundInputs)


@llvm_intrinsic
def _store_bfloat16(builder: Any, target: FloatPtr, values: Vector) -> None:
    emit_store_vector(builder, target, emit_round_to_bfloat16(builder, values))


@kernel
def run_round_inputs(operands: IntPtr, task: int) -> None:
    """Computes one task of a `RoundInputs`."""
    op = _read_round_inputs(operands)
    start, end = token_range(task, op.num_tokens)
    for token in range(start, end):
        x = advance(op.x, token * op.x_stride)
        for column in range(0, op.width, LANES):
            target = advance(op.out, token * op.out_stride + column // 2)
            _store_bfloat16(target, masked_load(x, column, op.width))
