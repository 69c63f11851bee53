"""The innermost product: up to TILE_ROWS rows of floats times one panel, summed in registers.

A panel is `depth` lines of PANEL values. In a bfloat16 panel, each 32-bit word pairs a column (low half)
with the one LANES further on (high half), so that a shift and a mask widen both exactly.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from triptych.kernels.cpu.jit import I32, I64, Bytes, Floats, call, kernel, native
from triptych.kernels.cpu.target import LANES, PANEL, TILE_ROWS, TILE_VECTORS, WIDENS_FLOAT16
from triptych.kernels.cpu.vectors import VECTOR, WORDS, emit_fma, emit_load, emit_splat, emit_store

CACHE_LINE = 64
_UNROLLED, _UNROLLED_PREFETCHES = 4, 2
"""Where little is fetched, lines share a turn of the loop, which leaves more slots for multiplications."""
_UNROLLED_PACE = _UNROLLED_PREFETCHES * CACHE_LINE // _UNROLLED
Widen = Callable[[Any, Any], list[Any]]


def _pieces(builder: Any, line: Any, kind: Any, count: int, size: int) -> list[Any]:
    return [emit_load(builder, builder.gep(line, [I64(index * size)]), kind) for index in range(count)]


def _read_float32(builder: Any, line: Any) -> list[Any]:
    return _pieces(builder, line, VECTOR, TILE_VECTORS, 4 * LANES)


def _widen_float16(builder: Any, line: Any) -> list[Any]:
    halves = _pieces(builder, line, ir.VectorType(ir.HalfType(), LANES), TILE_VECTORS, 2 * LANES)
    return [builder.fpext(half, VECTOR) for half in halves]


def _widen_bfloat16(builder: Any, line: Any) -> list[Any]:
    return [
        builder.bitcast(bits, VECTOR)
        for words in _pieces(builder, line, WORDS, TILE_VECTORS // 2, 4 * LANES)
        for bits in (builder.shl(words, WORDS([16] * LANES)), builder.and_(words, WORDS([-1 << 16] * LANES)))
    ]


def _emit_prefetches(builder: Any, start: Any, cache_lines: int) -> None:
    for index in range(cache_lines):
        line = builder.gep(start, [I64(index * CACHE_LINE)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))


@native
def prefetch(builder: Any, line: Bytes) -> None:
    _emit_prefetches(builder, line, 1)


def _define(widen: Widen, value_bytes: int) -> Any:
    line_bytes = PANEL * value_bytes

    @native
    def emit(
        builder: Any,
        rows: int,
        x: Floats,
        x_stride: int,
        panel: Bytes,
        depth: int,
        out: Floats,
        out_stride: int,
        resume: bool,
        ahead: Bytes,
        pace: int,
    ) -> None:
        def row_of(matrix: Any, stride: Any, row: int) -> Any:
            return builder.gep(matrix, [builder.mul(stride, I64(row))])

        def emit_height(height: int) -> None:
            sources = [row_of(x, x_stride, row) for row in range(height)]
            targets = [
                builder.gep(row_of(out, out_stride, row), [I64(column)])
                for row in range(height)
                for column in range(0, PANEL, LANES)
            ]
            sums = [cgutils.alloca_once_value(builder, VECTOR([0.0] * LANES)) for _ in targets]
            with builder.if_then(resume):
                for total, target in zip(sums, targets, strict=True):
                    builder.store(emit_load(builder, target), total)

            def emit_line(line: Any) -> None:
                columns = widen(builder, builder.gep(panel, [builder.mul(line, I64(line_bytes))]))
                for row, source in enumerate(sources):
                    factor = emit_splat(builder, builder.load(builder.gep(source, [line])))
                    for column, total in zip(columns, sums[row * TILE_VECTORS :], strict=False):
                        builder.store(emit_fma(builder, factor, column, builder.load(total)), total)

            def emit_lines(first: Any, end: Any, together: int, fetched: int) -> None:
                with cgutils.for_range_slice(builder, first, end, I64(together)) as (line, _):
                    _emit_prefetches(builder, builder.gep(ahead, [builder.mul(line, pace)]), fetched)
                    for index in range(together):
                        emit_line(builder.add(line, I64(index)))

            unrolled = I64(0)
            if height == TILE_ROWS and value_bytes == 4:
                keeps_up = builder.icmp_signed("<=", pace, I64(_UNROLLED_PACE))
                unrolled = builder.select(keeps_up, builder.and_(depth, I64(-_UNROLLED)), unrolled)
                emit_lines(I64(0), unrolled, _UNROLLED, _UNROLLED_PREFETCHES)
            emit_lines(unrolled, depth, 1, max(line_bytes // CACHE_LINE, 1))
            for total, target in zip(sums, targets, strict=True):
                emit_store(builder, target, builder.load(total))

        done = builder.append_basic_block("done")
        heights = builder.switch(rows, done)
        for height in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block(f"rows{height}")
            heights.add_case(I64(height), case)
            builder.position_at_end(case)
            emit_height(height)
            builder.branch(done)
        builder.position_at_end(done)

    @kernel
    def multiply(*operands: Any) -> None:
        """out[:rows] = x[:rows] @ panel, or with `resume` the sums in `out` go on.

        Meanwhile it prefetches from `ahead`, `pace` bytes for each line of the panel.
        """
        emit(*operands)

    return multiply


def _define_widening(widen: Widen) -> Any:
    @native
    def emit(builder: Any, panel: Bytes, lines: int, out: Floats) -> None:
        with cgutils.for_range(builder, lines) as loop:
            line = builder.gep(panel, [builder.mul(loop.index, I64(2 * PANEL))])
            target = builder.gep(out, [builder.mul(loop.index, I64(PANEL))])
            for index, column in enumerate(widen(builder, line)):
                emit_store(builder, builder.gep(target, [I64(index * LANES)]), column)

    return emit


widen_bfloat16 = _define_widening(_widen_bfloat16)
multiply_float32 = _define(_read_float32, 4)
multiply_bfloat16 = _define(_widen_bfloat16, 2)
# Where the processor cannot widen float16, `pack` makes no such panels.
multiply_float16 = _define(_widen_float16, 2) if WIDENS_FLOAT16 else multiply_bfloat16
widen_float16 = _define_widening(_widen_float16) if WIDENS_FLOAT16 else widen_bfloat16
