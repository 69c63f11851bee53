"""Attention's two products, whose right-hand matrix is read in place from the KV cache's blocks.

That matrix is a grid of the squares that `kv_cache` describes. Square (i, j) is at the address
`row_offsets[i] + column_offsets[j]`. For keys the columns come from the block table, and for values the rows.

Floats are added one term after another, and integers exactly. So a result does not depend on the tile.
"""

from typing import Any

from triptych.kernels.cpu.fp8 import load_fp8
from triptych.kernels.cpu.jit import (
    I64,
    FloatPtr,
    IntPtr,
    address_of,
    advance,
    as_ints,
    byte_ptr,
    ceil_div,
    float_ptr,
    inlined,
    kernel,
    llvm_intrinsic,
    standalone,
)
from triptych.kernels.cpu.kv_cache import BFLOAT16, ELEMENT_SIZES, FLOAT16, FLOAT32, FP8, INT16, PAIRED_ROWS
from triptych.kernels.cpu.microkernel import upcast_bfloat16, upcast_float16
from triptych.kernels.cpu.paged_microkernel import (
    A_COLUMNS,
    A_STRIDE,
    CURSOR_BLOCK_BYTES,
    CURSOR_ENTRY,
    CURSOR_LAST_ENTRY,
    CURSOR_OFFSET,
    CURSOR_ROW_BYTES,
    HALF_PRECISION_FORMATS,
    MAX_TILE_COLUMNS,
    MAX_TILE_PANELS,
    TILE_PANELS,
    multiply_tiles,
)
from triptych.kernels.cpu.target import LANES, MR, NR
from triptych.kernels.cpu.vectors import I32_VECTOR, emit_load, emit_store, load, store

_KC = 128
"""The rows of a panel that all tiles take in turn. They stay in the L1 cache, and their sum fits an int32."""
_MIN_PREFETCH_ROW_BYTES = 128
"""The least that is prefetched ahead, for each dimension of a head."""
_SQUARE_FLOATS = NR * NR
_COPY_FLOATS = _KC * MAX_TILE_COLUMNS
BUFFER_FLOATS = _COPY_FLOATS + _SQUARE_FLOATS + 2 * _KC
"""The scratch memory of `paged_gemm`: float32 copies of squares, one to transpose, and their offsets."""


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
        return MAX_TILE_PANELS
    return max(TILE_PANELS[m], _MIN_PREFETCH_ROW_BYTES // (NR * ELEMENT_SIZES[cache_format]), 1)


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
    shares_upcast = cache_format in HALF_PRECISION_FORMATS and m >= 2 * MR
    is_copied = is_transposed or cache_format == FP8 or shares_upcast
    kc = blocks_in_flight(cache_format, m) * NR if is_values else _KC
    num_panels = ceil_div(n, NR)
    # A partial tile follows the full ones while their squares are still in the L1 cache.
    is_one_call = m < MR or m % MR == 0
    panels_per_pass = num_panels if is_one_call and not is_copied else MAX_TILE_PANELS
    num_tiled_rows = m - m % MR

    untransposed = advance(buffer, _COPY_FLOATS)
    cursor = as_ints(advance(untransposed, _SQUARE_FLOATS))
    cursor[CURSOR_ENTRY] = address_of(prefetch_blocks)
    cursor[CURSOR_LAST_ENTRY] = address_of(advance(prefetch_blocks, num_prefetch_blocks - 1))
    cursor[CURSOR_OFFSET] = 0
    cursor[CURSOR_BLOCK_BYTES] = prefetch_bytes
    row_bytes = ceil_div(NR * ELEMENT_SIZES[cache_format], max(m // MR, 1))
    copy_rows = advance(cursor, CURSOR_ROW_BYTES + 1)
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
                cursor[CURSOR_ROW_BYTES] = 0 if first_row else row_bytes
                if first_row < end_row:
                    multiply_tiles(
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
