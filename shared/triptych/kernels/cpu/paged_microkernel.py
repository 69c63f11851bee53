"""The microkernel of `paged_gemm`: tiles of rows times a KV cache's squares, accumulated in registers."""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.cpu.groups import emit_shuffle
from triptych.kernels.cpu.jit import (
    I8,
    I32,
    I64,
    FloatPtr,
    IntPtr,
    emit_call,
    emit_prefetch,
    emit_switch,
    llvm_intrinsic,
    standalone,
)
from triptych.kernels.cpu.kv_cache import BFLOAT16, ELEMENT_SIZES, FLOAT16, FLOAT32, INT8, INT16
from triptych.kernels.cpu.microkernel import emit_bfloat16_row, emit_float16_row
from triptych.kernels.cpu.target import (
    CACHE_LINE_BYTES,
    CAN_UPCAST_FLOAT16,
    HAS_BYTE_PRODUCTS,
    HAS_VNNI,
    LANES,
    MR,
    NR,
    NR_VECTORS,
)
from triptych.kernels.cpu.vectors import (
    F32_VECTOR,
    I16_PAIRS,
    I32_VECTOR,
    PMADDWD,
    VECTOR_BYTES,
    emit_fma,
    emit_load,
    emit_loads,
    emit_splat,
    emit_store,
    f32_constant,
)

A_COLUMNS = 256
A_STRIDE = A_COLUMNS + CACHE_LINE_BYTES // 4
"""The stride of the left-hand matrix. As a constant it needs no registers, and it spreads over cache sets."""
MAX_TILE_COLUMNS = 64
"""The width of the widest tile. The rows of a result must have room for a multiple of it."""
MAX_TILE_PANELS = MAX_TILE_COLUMNS // NR
_MIN_ACCUMULATORS = 8
"""Two FMA units with a latency of four cycles need this many independent sums."""
TILE_PANELS = tuple(
    min(cdiv(_MIN_ACCUMULATORS, max(m * NR_VECTORS, 1)), MAX_TILE_PANELS) for m in range(MR + 1)
)
"""The width of a tile in panels, by its number of rows."""
_UNROLL = 2
HALF_PRECISION_FORMATS = (FLOAT16, BFLOAT16)
# The words of a prefetch cursor, which runs through a list of blocks in the order of their addresses, as the
# hardware's own prefetcher expects. An entry is an address in that list. The cursor advances by
# CURSOR_ROW_BYTES for each row of a panel that a tile reads.
CURSOR_ENTRY, CURSOR_LAST_ENTRY, CURSOR_OFFSET, CURSOR_BLOCK_BYTES, CURSOR_ROW_BYTES = range(5)


def _emit_row(builder: Any, cache_format: int, row: Any) -> list[Any]:
    """Emits the load of a square's row as float32 vectors, or of a pair of rows as int16 vectors."""
    if cache_format == FLOAT32:
        return emit_loads(builder, row, F32_VECTOR, NR_VECTORS, VECTOR_BYTES)
    if cache_format == INT16:
        return emit_loads(builder, row, I16_PAIRS, NR_VECTORS, VECTOR_BYTES)
    if cache_format == INT8:
        codes = emit_loads(builder, row, ir.VectorType(I8, 2 * LANES), NR_VECTORS, 2 * LANES)
        return [builder.sext(each, I16_PAIRS) for each in codes]
    if cache_format == FLOAT16 and CAN_UPCAST_FLOAT16:
        return emit_float16_row(builder, row)
    return emit_bfloat16_row(builder, row)


def _emit_pair_products(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Emits `sums` plus each lane's two products of int16s. With VNNI, LLVM makes it one instruction."""
    a = builder.bitcast(a, I16_PAIRS)
    if HAS_BYTE_PRODUCTS:
        return builder.add(sums, emit_call(builder, PMADDWD, I32_VECTOR, a, b))
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    evens, odds = (emit_shuffle(builder, products, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.add(sums, builder.add(evens, odds))


def _emit_take(builder: Any, cursor: Any, num_bytes: Any) -> Any:
    """Emits the address at a prefetch cursor, which then moves on. It goes through the last block again."""
    fields = [
        builder.gep(cursor, [I64(field)])
        for field in (CURSOR_ENTRY, CURSOR_LAST_ENTRY, CURSOR_OFFSET, CURSOR_BLOCK_BYTES)
    ]
    entry, last_entry, offset, block_bytes = (builder.load(field) for field in fields)
    block = builder.load(builder.inttoptr(entry, I64.as_pointer()))
    next_offset = builder.add(offset, num_bytes)
    is_finished = builder.icmp_signed(">=", next_offset, block_bytes)
    has_next = builder.and_(is_finished, builder.icmp_signed("<", entry, last_entry))
    builder.store(builder.add(entry, builder.select(has_next, I64(8), I64(0))), fields[CURSOR_ENTRY])
    builder.store(builder.select(is_finished, I64(0), next_offset), fields[CURSOR_OFFSET])
    return builder.inttoptr(builder.add(block, offset), I8.as_pointer())


def _emit_min(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.icmp_signed("<", x, y), x, y)


@dataclass(frozen=True)
class _TileEmitter:
    """Emits the loops over one shape of tile in one format. The fields from `k` on are LLVM values."""

    builder: Any
    cache_format: int
    num_rows: int
    is_one_of_many: bool
    """Whether other tiles follow on the same panel. Then FMAs are the limit, and otherwise memory is."""
    k: Any
    row_offsets: Any
    cursor: Any
    c_stride: Any
    accumulate: Any

    @property
    def is_integer(self) -> bool:
        return self.cache_format >= INT16

    @property
    def rows_per_step(self) -> int:
        return 2 if self.is_integer else 1

    @property
    def step_bytes(self) -> int:
        return self.rows_per_step * NR * ELEMENT_SIZES[self.cache_format]

    def emit_panels(self, num_tiles: Any, num_panels: Any, a: Any, column_offsets: Any, c: Any) -> None:
        builder = self.builder
        width = TILE_PANELS[self.num_rows]
        last_panel = builder.sub(num_panels, I64(1))
        with cgutils.for_range_slice(builder, I64(0), num_panels, I64(width)) as (panel, _):
            # A tile that reaches past the last panel repeats it.
            panels = [
                _emit_min(builder, builder.add(panel, I64(index)), last_panel) for index in range(width)
            ]
            columns = [builder.load(builder.gep(column_offsets, [each])) for each in panels]
            c_panel = builder.gep(c, [builder.mul(panel, I64(NR))])
            with cgutils.for_range(builder, num_tiles if self.is_one_of_many else I64(1)) as loop:
                row = builder.mul(loop.index, I64(self.num_rows))
                a_tile = builder.gep(a, [builder.mul(row, I64(A_STRIDE))])
                self._emit_tile(a_tile, columns, builder.gep(c_panel, [builder.mul(row, self.c_stride)]))

    def _emit_tile(self, a: Any, columns: list[Any], c: Any) -> None:
        builder = self.builder
        c_pointers = [
            builder.gep(c, [builder.add(builder.mul(self.c_stride, I64(row)), I64(column))])
            for row in range(self.num_rows)
            for column in range(0, len(columns) * NR, LANES)
        ]
        zero = I32_VECTOR(None) if self.is_integer else f32_constant(0.0)
        # LLVM promotes these stack slots to registers.
        accumulators = [cgutils.alloca_once_value(builder, zero) for _ in c_pointers]
        if not self.is_integer:
            with builder.if_then(self.accumulate):
                for accumulator, pointer in zip(accumulators, c_pointers, strict=True):
                    builder.store(emit_load(builder, pointer), accumulator)
        self._emit_squares(a, columns, accumulators)
        for accumulator, pointer in zip(accumulators, c_pointers, strict=True):
            sums = builder.load(accumulator)
            if self.is_integer:
                previous = builder.select(self.accumulate, emit_load(builder, pointer), f32_constant(0.0))
                sums = builder.fadd(builder.sitofp(sums, F32_VECTOR), previous)
            emit_store(builder, pointer, sums)

    def _emit_squares(self, a: Any, columns: list[Any], accumulators: list[Any]) -> None:
        """Emits the loop over k, a square at a time."""
        builder = self.builder
        square_steps = I64(NR // self.rows_per_step)
        num_steps = builder.udiv(self.k, I64(self.rows_per_step))
        row_bytes = builder.load(builder.gep(self.cursor, [I64(CURSOR_ROW_BYTES)]))

        def emit_square(square: Any, count: Any, unroll: int = 1, upcoming: Any = None) -> None:
            offset = builder.load(builder.gep(self.row_offsets, [square]))
            starts = [builder.inttoptr(builder.add(offset, column), I8.as_pointer()) for column in columns]
            a_square = builder.gep(a, [builder.mul(square, square_steps)])
            prefetch_stride = len(columns) * self.step_bytes
            with cgutils.for_range_slice(builder, I64(0), count, I64(unroll)) as (first, _):
                for line in range(0, 0 if upcoming is None else prefetch_stride, CACHE_LINE_BYTES):
                    index = builder.add(builder.mul(first, I64(prefetch_stride)), I64(line))
                    emit_prefetch(builder, builder.gep(upcoming, [index]))
                for step in (builder.add(first, I64(index)) for index in range(unroll)):
                    rows = [builder.gep(start, [builder.mul(step, I64(self.step_bytes))]) for start in starts]
                    self._emit_step(builder.gep(a_square, [step]), rows, accumulators)

        if self.is_one_of_many:
            num_bytes = builder.mul(self.k, row_bytes)
            upcoming = _emit_take(builder, self.cursor, num_bytes)
            with cgutils.for_range_slice(builder, I64(0), num_bytes, I64(CACHE_LINE_BYTES)) as (line, _):
                emit_prefetch(builder, builder.gep(upcoming, [line]))
            num_whole_squares = builder.udiv(num_steps, square_steps)
            with cgutils.for_range(builder, num_whole_squares) as loop:
                # LLVM splits a VNNI instruction in two if another follows it on the same accumulator.
                emit_square(loop.index, square_steps, unroll=1 if self.is_integer and HAS_VNNI else _UNROLL)
            emit_square(num_whole_squares, builder.urem(num_steps, square_steps))
            return
        with cgutils.for_range_slice(builder, I64(0), num_steps, square_steps) as (first, square):
            count = _emit_min(builder, builder.sub(num_steps, first), square_steps)
            num_bytes = builder.mul(builder.mul(count, I64(self.rows_per_step * len(columns))), row_bytes)
            emit_square(square, count, upcoming=_emit_take(builder, self.cursor, num_bytes))

    def _emit_step(self, a_column: Any, panel_rows: list[Any], accumulators: list[Any]) -> None:
        """Emits the addition of one column of `a` times one row of each panel."""
        builder = self.builder

        def a_vector(row: int) -> Any:
            return emit_splat(builder, builder.load(builder.gep(a_column, [I64(row * A_STRIDE)])))

        def update(row: int, column: int, a: Any, b: Any) -> None:
            slot = accumulators[row * len(panel_rows) * NR_VECTORS + column]
            emit_product = _emit_pair_products if self.is_integer else emit_fma
            builder.store(emit_product(builder, a, b, builder.load(slot)), slot)

        # Of the two operands, the one with fewer vectors is kept in registers.
        if len(panel_rows) == 1:
            b_vectors = _emit_row(builder, self.cache_format, panel_rows[0])
            for row in range(self.num_rows):
                a = a_vector(row)
                for column, b in enumerate(b_vectors):
                    update(row, column, a, b)
            return
        a_vectors = [a_vector(row) for row in range(self.num_rows)]
        for panel, panel_row in enumerate(panel_rows):
            for column, b in enumerate(_emit_row(builder, self.cache_format, panel_row), panel * NR_VECTORS):
                for row, a in enumerate(a_vectors):
                    update(row, column, a, b)


@llvm_intrinsic
def _emit_tiles(
    builder: Any,
    cache_format: int,
    m: int,
    k: int,
    num_panels: int,
    a: FloatPtr,
    row_offsets: IntPtr,
    column_offsets: IntPtr,
    cursor: IntPtr,
    c: FloatPtr,
    c_stride: int,
    accumulate: bool,
) -> None:
    def emit_format(each_format: int) -> None:
        def emit_shape(rows: int) -> None:
            operands = (k, row_offsets, cursor, c_stride, accumulate)
            emitter = _TileEmitter(builder, each_format, min(rows, MR), rows > MR, *operands)
            emitter.emit_panels(builder.udiv(m, I64(MR)), num_panels, a, column_offsets, c)

        max_rows = MR if each_format in HALF_PRECISION_FORMATS else MR + 1
        emit_switch(builder, _emit_min(builder, m, I64(MR + 1)), range(1, max_rows + 1), emit_shape)

    emit_switch(builder, cache_format, (FLOAT32, FLOAT16, BFLOAT16, INT16, INT8), emit_format)


@standalone
def multiply_tiles(
    cache_format: int,
    m: int,
    k: int,
    num_panels: int,
    a: FloatPtr,
    row_offsets: IntPtr,
    column_offsets: IntPtr,
    cursor: IntPtr,
    c: FloatPtr,
    c_stride: int,
    accumulate: bool,
) -> None:
    """Multiplies `m` rows, which are one tile or several full ones, by every panel."""
    _emit_tiles(
        cache_format, m, k, num_panels, a, row_offsets, column_offsets, cursor, c, c_stride, accumulate
    )
