"""One token times GEMV_PANELS 16-bit panels, which are read side by side.

With AVX2 a panel has only two accumulators, so each multiplication waits for the one before it. A core also
reads several streams from memory faster than one. The sums are those of the microkernel, bit for bit.
"""

from typing import Any

from numba.core import cgutils

from triptych.kernels.cpu.jit import (
    I64,
    BytePtr,
    FloatPtr,
    emit_prefetch,
    llvm_intrinsic,
)
from triptych.kernels.cpu.microkernel import RowLoader, emit_bfloat16_row, emit_float16_row
from triptych.kernels.cpu.target import CACHE_LINE_BYTES, CAN_UPCAST_FLOAT16, LANES, NR, NR_VECTORS
from triptych.kernels.cpu.vectors import emit_fma, emit_splat, emit_store, f32_constant

GEMV_PANELS = 4 if NR_VECTORS == 2 else 1
"""The number of panels that one token is multiplied by at a time."""
_ROW_BYTES = 2 * NR
GEMV_PREFETCH_BYTES = 1024 if GEMV_PANELS > 1 else 4096


def _make_multiply(emit_panel_row: RowLoader) -> Any:
    """Builds an intrinsic that writes x[:k] times each of GEMV_PANELS consecutive panels to `sums`."""

    @llvm_intrinsic
    def multiply(builder: Any, k: int, x: FloatPtr, panels: BytePtr, sums: FloatPtr) -> None:
        num_accumulators = GEMV_PANELS * NR_VECTORS
        accumulators = [
            cgutils.alloca_once_value(builder, f32_constant(0.0)) for _ in range(num_accumulators)
        ]
        starts = [
            builder.gep(panels, [builder.mul(k, I64(index * _ROW_BYTES))]) for index in range(GEMV_PANELS)
        ]
        with cgutils.for_range(builder, k) as loop:
            x_value = emit_splat(builder, builder.load(builder.gep(x, [loop.index])))
            weights = []
            for start in starts:
                row = builder.gep(start, [builder.mul(loop.index, I64(_ROW_BYTES))])
                for offset in range(0, _ROW_BYTES, CACHE_LINE_BYTES):
                    emit_prefetch(builder, builder.gep(row, [I64(GEMV_PREFETCH_BYTES + offset)]))
                weights += emit_panel_row(builder, row)
            for accumulator, weight in zip(accumulators, weights, strict=True):
                builder.store(emit_fma(builder, x_value, weight, builder.load(accumulator)), accumulator)
        for index, accumulator in enumerate(accumulators):
            emit_store(builder, builder.gep(sums, [I64(index * LANES)]), builder.load(accumulator))

    return multiply


gemv_bfloat16 = _make_multiply(emit_bfloat16_row)
# Without the instruction `pack` makes no float16 panels, so that form only has to compile.
gemv_float16 = _make_multiply(emit_float16_row if CAN_UPCAST_FLOAT16 else emit_bfloat16_row)
