"""One token times a 16-bit weight. A task is PANELS_PER_TASK panels, which it reads side by side.

With AVX2 a panel has only two accumulators, so each multiplication waits for the one before it. A core also
reads several streams from memory faster than one. The sums are those of `gemm`, bit for bit.
"""

from typing import Any

from numba.core import cgutils

from triptych.kernels.cpu.gemm import BFLOAT16, FLOAT16, Gemm, epilogue, read_gemm
from triptych.kernels.cpu.jit import (
    I64,
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    emit_prefetch,
    kernel,
    llvm_intrinsic,
)
from triptych.kernels.cpu.microkernel import RowLoader, emit_bfloat16_row, emit_float16_row
from triptych.kernels.cpu.target import CAN_UPCAST_FLOAT16, LANES, NR, NR_VECTORS
from triptych.kernels.cpu.vectors import emit_fma, emit_splat, emit_store, f32_constant

PANELS_PER_TASK = 4
_ROW_BYTES = 2 * NR
_PREFETCH_DISTANCE_BYTES = 1024


class Gemv(Gemm):
    """The operands of a `Gemm` for which `can_run` holds."""


def can_run(op: Gemm) -> bool:
    """Returns whether a product is one that `run_gemv` computes, and faster than `run_gemm`."""
    is_16bit = op.weight_format in (BFLOAT16, FLOAT16)
    return NR_VECTORS == 2 and op.m == 1 and is_16bit and op.num_panels >= PANELS_PER_TASK


def _make_multiply(emit_panel_row: RowLoader) -> Any:
    """Builds an intrinsic that writes x[:k] times each of PANELS_PER_TASK consecutive panels to `sums`."""

    @llvm_intrinsic
    def multiply(builder: Any, k: int, x: FloatPtr, panels: BytePtr, sums: FloatPtr) -> None:
        num_accumulators = PANELS_PER_TASK * NR_VECTORS
        accumulators = [
            cgutils.alloca_once_value(builder, f32_constant(0.0)) for _ in range(num_accumulators)
        ]
        starts = [
            builder.gep(panels, [builder.mul(k, I64(index * _ROW_BYTES))]) for index in range(PANELS_PER_TASK)
        ]
        with cgutils.for_range(builder, k) as loop:
            x_value = emit_splat(builder, builder.load(builder.gep(x, [loop.index])))
            weights = []
            for start in starts:
                row = builder.gep(start, [builder.mul(loop.index, I64(_ROW_BYTES))])
                emit_prefetch(builder, builder.gep(row, [I64(_PREFETCH_DISTANCE_BYTES)]))
                weights += emit_panel_row(builder, row)
            for accumulator, weight in zip(accumulators, weights, strict=True):
                builder.store(emit_fma(builder, x_value, weight, builder.load(accumulator)), accumulator)
        for index, accumulator in enumerate(accumulators):
            emit_store(builder, builder.gep(sums, [I64(index * LANES)]), builder.load(accumulator))

    return multiply


_multiply_bfloat16 = _make_multiply(emit_bfloat16_row)
# Without the instruction `pack` makes no float16 panels, so that form only has to compile.
_multiply_float16 = _make_multiply(emit_float16_row if CAN_UPCAST_FLOAT16 else emit_bfloat16_row)


@kernel
def run_gemv(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `Gemv`."""
    op = read_gemm(operands)
    # The last task may begin with panels of the one before it, whose sums it discards.
    first_panel = min(task * PANELS_PER_TASK, op.num_panels - PANELS_PER_TASK)
    panels = advance(op.weight, op.panel_offsets[first_panel])
    if op.weight_format == FLOAT16:
        _multiply_float16(op.k, op.x, panels, scratch)
    else:
        _multiply_bfloat16(op.k, op.x, panels, scratch)
    for panel_index in range(task * PANELS_PER_TASK, first_panel + PANELS_PER_TASK):
        epilogue(op, advance(scratch, (panel_index - first_panel) * NR), 0, 1, panel_index)
