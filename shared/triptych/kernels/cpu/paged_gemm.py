"""Attention's two products, whose right-hand matrix is read in place from the KV cache's blocks.

That matrix is a grid of the squares that `kv_cache` describes. Square (i, j) is at the address
`row_offsets[i] + column_offsets[j]`. For keys the columns come from the block table, and for values the rows.

Floats are added one term after another, and integers exactly. So a result does not depend on the tile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from triptych.kernels.cpu.fp8 import load_fp8
from triptych.kernels.cpu.groups import emit_shuffle
from triptych.kernels.cpu.jit import (
    I8,
    I32,
    I64,
    FloatPtr,
    IntPtr,
    advance,
    byte_ptr,
    ceil_div,
    emit_call,
    emit_prefetch,
    float_ptr,
    inlined,
    kernel,
    llvm_intrinsic,
    standalone,
)
from triptych.kernels.cpu.kv_cache import (
    BFLOAT16,
    ELEMENT_SIZES,
    FLOAT16,
    FLOAT32,
    FP8,
    INT8,
    INT16,
    PAIRED_ROWS,
)
from triptych.kernels.cpu.microkernel import (
    emit_bfloat16_row,
    emit_float16_row,
    upcast_bfloat16,
    upcast_float16,
)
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
    I32_VECTOR,
    VECTOR_BYTES,
    emit_fma,
    emit_load,
    emit_loads,
    emit_splat,
    emit_store,
    f32_constant,
    load,
    store,
)

A_COLUMNS = 256
A_STRIDE = A_COLUMNS + CACHE_LINE_BYTES // 4
"""The stride of the left-hand matrix. As a constant it needs no registers, and it spreads over cache sets."""
MAX_TILE_COLUMNS = 64
"""The width of the widest tile. The rows of a result must have room for a multiple of it."""
_KC = 128
"""The rows of a panel that all tiles take in turn. They stay in the L1 cache, and their sum fits an int32."""
_MAX_TILE_PANELS = MAX_TILE_COLUMNS // NR
_MIN_ACCUMULATORS = 8
"""Two FMA units with a latency of four cycles need this many independent sums."""
_TILE_PANELS = tuple(
    min(-(-_MIN_ACCUMULATORS // max(m * NR_VECTORS, 1)), _MAX_TILE_PANELS) for m in range(MR + 1)
)
"""The width of a tile in panels, by its number of rows."""
_UNROLL = 2
_MIN_PREFETCH_ROW_BYTES = 128
"""The least that is prefetched ahead, for each dimension of a head."""
_16_BIT_FLOATS = (FLOAT16, BFLOAT16)
_SQUARE_FLOATS = NR * NR
_COPY_FLOATS = _KC * MAX_TILE_COLUMNS
BUFFER_FLOATS = _COPY_FLOATS + _SQUARE_FLOATS + 2 * _KC
"""The scratch memory of `paged_gemm`: float32 copies of squares, one to transpose, and their offsets."""

# The words of a prefetch cursor, which runs through a list of blocks in the order of their addresses, as the
# hardware's own prefetcher expects. An entry is an address in that list. The cursor advances by
# _ROW_BYTES for each row of a panel that a tile reads.
_ENTRY, _LAST_ENTRY, _OFFSET, _BLOCK_BYTES, _ROW_BYTES = range(5)

_I16_VECTOR = ir.VectorType(ir.IntType(16), 2 * LANES)
_MADD = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"


@llvm_intrinsic
def as_ints(builder: Any, pointer: FloatPtr) -> IntPtr:
    return builder.bitcast(pointer, I64.as_pointer())


@llvm_intrinsic
def address_of(builder: Any, pointer: IntPtr) -> int:
    return builder.ptrtoint(pointer, I64)  # type: ignore[no-any-return]


def _emit_row(builder: Any, cache_format: int, row: Any) -> list[Any]:
    """Emits the load of a square's row as float32 vectors, or of a pair of rows as int16 vectors."""
    if cache_format == FLOAT32:
        return emit_loads(builder, row, F32_VECTOR, NR_VECTORS, VECTOR_BYTES)
    if cache_format == INT16:
        return emit_loads(builder, row, _I16_VECTOR, NR_VECTORS, VECTOR_BYTES)
    if cache_format == INT8:
        codes = emit_loads(builder, row, ir.VectorType(I8, 2 * LANES), NR_VECTORS, 2 * LANES)
        return [builder.sext(each, _I16_VECTOR) for each in codes]
    if cache_format == FLOAT16 and CAN_UPCAST_FLOAT16:
        return emit_float16_row(builder, row)
    return emit_bfloat16_row(builder, row)


def _emit_pair_products(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Emits `sums` plus each lane's two products of int16s. With VNNI, LLVM makes it one instruction."""
    a = builder.bitcast(a, _I16_VECTOR)
    if HAS_BYTE_PRODUCTS:
        return builder.add(sums, emit_call(builder, _MADD, I32_VECTOR, a, b))
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    evens, odds = (emit_shuffle(builder, products, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.add(sums, builder.add(evens, odds))


def _emit_take(builder: Any, cursor: Any, num_bytes: Any) -> Any:
    """Emits the address at a prefetch cursor, which then moves on. It goes through the last block again."""
    fields = [builder.gep(cursor, [I64(field)]) for field in (_ENTRY, _LAST_ENTRY, _OFFSET, _BLOCK_BYTES)]
    entry, last_entry, offset, block_bytes = (builder.load(field) for field in fields)
    block = builder.load(builder.inttoptr(entry, I64.as_pointer()))
    next_offset = builder.add(offset, num_bytes)
    is_finished = builder.icmp_signed(">=", next_offset, block_bytes)
    has_next = builder.and_(is_finished, builder.icmp_signed("<", entry, last_entry))
    builder.store(builder.add(entry, builder.select(has_next, I64(8), I64(0))), fields[_ENTRY])
    builder.store(builder.select(is_finished, I64(0), next_offset), fields[_OFFSET])
    return builder.inttoptr(builder.add(block, offset), I8.as_pointer())


def _emit_min(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.icmp_signed("<", x, y), x, y)


def _emit_switch(builder: Any, value: Any, cases: Any, emit_case: Callable[[int], None]) -> None:
    done = builder.append_basic_block("done")
    switch = builder.switch(value, done)
    for case in cases:
        block = builder.append_basic_block(f"case{case}")
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        emit_case(case)
        builder.branch(done)
    builder.position_at_end(done)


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
        width = _TILE_PANELS[self.num_rows]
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
        row_bytes = builder.load(builder.gep(self.cursor, [I64(_ROW_BYTES)]))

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

        max_rows = MR if each_format in _16_BIT_FLOATS else MR + 1
        _emit_switch(builder, _emit_min(builder, m, I64(MR + 1)), range(1, max_rows + 1), emit_shape)

    _emit_switch(builder, cache_format, (FLOAT32, FLOAT16, BFLOAT16, INT16, INT8), emit_format)


@standalone
def _multiply_tiles(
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


@kernel
def _copy_square(cache_format: int, address: int, num_rows: int, out: FloatPtr) -> None:
    """Converts the first rows of a square of floats to float32."""
    square = byte_ptr(address)
    if cache_format == FLOAT16:
        upcast_float16(square, num_rows, out)
    elif cache_format == BFLOAT16:
        upcast_bfloat16(square, num_rows, out)
    else:
        for index in range(0, num_rows * NR, LANES):
            is_fp8 = cache_format == FP8
            store(out, index, load_fp8(advance(square, index)) if is_fp8 else load(float_ptr(address), index))


@llvm_intrinsic
def _transpose_vectors(builder: Any, source: FloatPtr, target: FloatPtr) -> None:
    """Transposes LANES x LANES floats of a square, by swapping ever larger parts across the diagonal."""
    rows = [emit_load(builder, builder.gep(source, [I64(row * NR)])) for row in range(LANES)]
    for size in (1 << bit for bit in range(LANES.bit_length() - 1)):
        upper_lanes = I32_VECTOR([LANES + lane - size if lane & size else lane for lane in range(LANES)])
        lower_lanes = I32_VECTOR([LANES + lane if lane & size else lane + size for lane in range(LANES)])
        for row in (row for row in range(LANES) if not row & size):
            upper, lower = rows[row], rows[row + size]
            rows[row] = builder.shuffle_vector(upper, lower, upper_lanes)
            rows[row + size] = builder.shuffle_vector(upper, lower, lower_lanes)
    for row, vector in enumerate(rows):
        emit_store(builder, builder.gep(target, [I64(row * NR)]), vector)


@inlined
def _transpose_square(source: FloatPtr, target: FloatPtr) -> None:
    for row in range(0, NR, LANES):
        for column in range(0, NR, LANES):
            _transpose_vectors(advance(source, row * NR + column), advance(target, column * NR + row))


@inlined
def blocks_in_flight(cache_format: int, m: int) -> int:
    """Returns the number of blocks that a product of `m` rows reads side by side, and prefetches ahead."""
    # In an integer cache this is also the length of an exact sum, which must not depend on `m`.
    if m >= 2 * MR or cache_format >= INT16:
        return _KC // NR
    if m > MR:
        return _MAX_TILE_PANELS
    return max(_TILE_PANELS[m], _MIN_PREFETCH_ROW_BYTES // (NR * ELEMENT_SIZES[cache_format]), 1)


@standalone
def paged_gemm(
    cache_format: int,
    m: int,
    k: int,
    n: int,
    a: FloatPtr,
    row_offsets: IntPtr,
    column_offsets: IntPtr,
    is_values: bool,
    is_transposed: bool,
    prefetch_blocks: IntPtr,
    num_prefetch_blocks: int,
    prefetch_bytes: int,
    c: FloatPtr,
    c_stride: int,
    buffer: FloatPtr,
) -> None:
    """Computes c[:m, :n] = a[:m, :k] @ squares. With `is_values`, the sums in `c` continue.

    `a` is pages of [m, A_STRIDE], each with A_COLUMNS of its columns. In an integer format a float holds a
    pair of int16s, and rows are padded with zeros to whole pairs. With `is_transposed`, each square is
    transposed first. Meanwhile `prefetch_bytes` are prefetched at each address in `prefetch_blocks`, at the
    rate at which squares are used up.
    """
    is_integer = cache_format >= INT16
    if is_integer:
        k = ceil_div(k, PAIRED_ROWS) * PAIRED_ROWS
    # An upcast takes the issue slots of multiplications, so several full tiles share one.
    shares_upcast = cache_format in _16_BIT_FLOATS and m >= 2 * MR
    is_copied = is_transposed or cache_format == FP8 or shares_upcast
    kc = blocks_in_flight(cache_format, m) * NR if is_values else _KC
    num_panels = ceil_div(n, NR)
    # A partial tile follows the full ones while their squares are still in the L1 cache.
    is_one_call = m < MR or m % MR == 0
    panels_per_pass = num_panels if is_one_call and not is_copied else _MAX_TILE_PANELS
    num_tiled_rows = m - m % MR

    untransposed = advance(buffer, _COPY_FLOATS)
    cursor = as_ints(advance(untransposed, _SQUARE_FLOATS))
    cursor[_ENTRY] = address_of(prefetch_blocks)
    cursor[_LAST_ENTRY] = address_of(advance(prefetch_blocks, num_prefetch_blocks - 1))
    cursor[_OFFSET] = 0
    cursor[_BLOCK_BYTES] = prefetch_bytes
    row_bytes = ceil_div(NR * ELEMENT_SIZES[cache_format], max(m // MR, 1))
    copy_rows = advance(cursor, _ROW_BYTES + 1)
    copy_columns = advance(copy_rows, _KC // NR)

    start = 0
    while start < k:
        end = min(start + kc, k)
        a_start = start // 2 if is_integer else start
        a_part = advance(a, a_start // A_COLUMNS * m * A_STRIDE + a_start % A_COLUMNS)
        first_panel = 0
        while first_panel < num_panels:
            pass_panels = min(panels_per_pass, num_panels - first_panel)
            rows = advance(row_offsets, start // NR)
            columns = advance(column_offsets, first_panel)
            if is_copied:
                for i in range(ceil_div(end - start, NR)):
                    copy_rows[i] = address_of(as_ints(advance(buffer, i * _SQUARE_FLOATS)))
                    for j in range(pass_panels):
                        copy_columns[j] = 4 * j * _KC * NR
                        square = advance(buffer, j * _KC * NR + i * _SQUARE_FLOATS)
                        num_rows = min(
                            NR, n - (first_panel + j) * NR if is_transposed else end - start - i * NR
                        )
                        target = untransposed if is_transposed else square
                        _copy_square(cache_format, rows[i] + columns[j], num_rows, target)
                        if is_transposed:
                            _transpose_square(untransposed, square)
                rows = copy_rows
                columns = copy_columns
            for first_row, end_row in ((0, num_tiled_rows), (num_tiled_rows, m)):
                # Only the first tiles to read the squares move the cursor.
                cursor[_ROW_BYTES] = 0 if first_row else row_bytes
                if first_row < end_row:
                    _multiply_tiles(
                        FLOAT32 if is_copied else cache_format,
                        end_row - first_row,
                        end - start,
                        pass_panels,
                        advance(a_part, first_row * A_STRIDE),
                        rows,
                        columns,
                        cursor,
                        advance(c, first_row * c_stride + first_panel * NR),
                        c_stride,
                        is_values or start > 0,
                    )
            first_panel += pass_panels
        start = end
