"""Matrix products with their bias, activation and residual. A task is one block of rows times one panel."""

from typing import NamedTuple

from triptych.kernels.cpu.codes import widen_lines
from triptych.kernels.cpu.compact import GROUP_BYTES, GROUP_LINES, expand, read_flags
from triptych.kernels.cpu.functions import gelu, gelu_tanh, silu
from triptych.kernels.cpu.jit import Bytes, Floats, Ints, as_bytes, as_floats, at, inlined, kernel, reader
from triptych.kernels.cpu.target import LANES, PANEL, TILE_ROWS, WIDENING_DELAYS
from triptych.kernels.cpu.tile import (
    CACHE_LINE,
    multiply_bfloat16,
    multiply_float16,
    multiply_float32,
    prefetch,
    widen_bfloat16,
    widen_float16,
)
from triptych.kernels.cpu.vectors import load, load_within, splat, store_within
from triptych.kernels.interface import Activation

FLOAT32, BFLOAT16, FLOAT16, COMPACT, FOUR_BITS, FP8_CODES = range(6)
_SUMS = TILE_ROWS * PANEL
_GELU, _GELU_TANH, _SWIGLU = int(Activation.GELU), int(Activation.GELU_TANH), int(Activation.SWIGLU)
_QUICK_GELU, _QUICK_SLOPE = int(Activation.QUICK_GELU), 1.702
_GEGLU_TANH = int(Activation.GEGLU_TANH)
_STREAM_AHEAD_BYTES = 4096
_STREAM_LINES, _FEW_TILES_LINES, _SHARED_LINES = 32, 128, 512
"""The lines widened at a time. Short runs keep reading flowing; long ones spare storing and loading sums."""
_WORTH_WIDENING = 8
"""The tiles that repay storing widened lines."""


class Product(NamedTuple):
    x: Floats
    x_stride: int
    rows: int
    block_rows: int
    depth: int
    weights: Bytes
    weight_type: int
    floor: int
    offsets: Ints
    panels: int
    bias: Floats
    bias_stride: int
    activation: int
    out: Floats
    out_stride: int
    columns: int
    add: int
    table: Floats
    group: int
    has_offsets: int
    zeros: Floats


_read = reader(Product)


def scratch_floats(depth: int, rows: int) -> int:
    """Room for a tile's sums, an expanded panel and its flags, or for widened lines and a block's sums."""
    return max(_SUMS + depth * PANEL + depth + GROUP_BYTES, (_SHARED_LINES + rows) * PANEL)


@inlined
def _output_width(op: Product) -> int:
    return PANEL // 2 if op.activation in (_SWIGLU, _GEGLU_TANH) else PANEL


@inlined
def _fetch_outputs(op: Product, first_row: int, rows: int, panel: int) -> None:
    """A tower's outputs outgrow the core's cache, and `_finish` would wait for each row."""
    width = _output_width(op)
    for row in range(first_row, first_row + rows):
        for offset in range(0, 4 * width, CACHE_LINE):
            prefetch(at(as_bytes(at(op.out, row * op.out_stride + panel * width)), offset))


@inlined
def _finish(op: Product, sums: Floats, first_row: int, rows: int, panel: int) -> None:
    width = _output_width(op)
    bias = at(op.bias, panel * op.bias_stride)
    columns = min(width, op.columns - panel * width)
    for row in range(rows):
        out = at(op.out, (first_row + row) * op.out_stride + panel * width)
        for column in range(0, columns, LANES):
            y = load(sums, row * PANEL + column) + load(bias, column)
            if op.activation == _SWIGLU:
                y = silu(y) * (load(sums, row * PANEL + width + column) + load(bias, width + column))
            elif op.activation == _GEGLU_TANH:
                y = gelu_tanh(y) * (load(sums, row * PANEL + width + column) + load(bias, width + column))
            elif op.activation == _GELU_TANH:
                y = gelu_tanh(y)
            elif op.activation == _GELU:
                y = gelu(y)
            elif op.activation == _QUICK_GELU:
                y = silu(y * splat(_QUICK_SLOPE)) / splat(_QUICK_SLOPE)
            if op.add:
                y = y + load_within(out, column, columns)
            store_within(out, column, columns, y)


@kernel
def _widen(op: Product, panel: Bytes, first: int, end: int, target: Floats) -> None:
    """The lines of a panel from `first` up to `end`."""
    if op.weight_type == BFLOAT16:
        widen_bfloat16(at(panel, 2 * PANEL * first), end - first, target)
        return
    if op.weight_type == FLOAT16:
        widen_float16(at(panel, 2 * PANEL * first), end - first, target)
        return
    scales, factors = as_floats(panel), -(-op.depth // op.group) * PANEL
    codes, line = at(panel, 4 * factors * (1 + op.has_offsets)), first
    while line < end:
        group = line // op.group
        lines, own = min((group + 1) * op.group, end) - line, at(scales, group * PANEL)
        offsets, out = at(own, factors) if op.has_offsets else op.zeros, at(target, (line - first) * PANEL)
        if op.weight_type == FOUR_BITS:
            widen_lines(at(codes, line * PANEL // 2), lines, op.table, True, own, offsets, out)
        else:
            widen_lines(at(codes, line * PANEL), lines, op.table, False, own, offsets, out)
        line += lines


@kernel
def _widen_and_multiply(
    op: Product, weights: Bytes, first: int, count: int, panel: int, wide: Floats, ahead: Bytes, pace: int
) -> None:
    """Widens a run of lines once for all the tiles."""
    tiles = -(-count // TILE_ROWS)
    run = _STREAM_LINES if tiles == 1 else _FEW_TILES_LINES if tiles < _WORTH_WIDENING else _SHARED_LINES
    for line in range(0, op.depth, run):
        lines, is_last = min(run, op.depth - line), line + run >= op.depth
        _widen(op, weights, line, line + lines, wide)
        for row in range(0, count, TILE_ROWS):
            rows, x = min(TILE_ROWS, count - row), at(op.x, (first + row) * op.x_stride + line)
            sums = at(wide, (_SHARED_LINES + row) * PANEL)
            if is_last:
                _fetch_outputs(op, first + row, rows, panel)
            multiply_float32(rows, x, op.x_stride, as_bytes(wide), lines, sums, PANEL, line > 0, ahead, pace)
            ahead = at(ahead, pace * lines)
            if is_last:
                _finish(op, sums, first + row, rows, panel)


@kernel
def run_product(operands: Ints, task: int, sums: Floats) -> None:
    op = _read(operands)
    block, panel = divmod(task, op.panels)
    row = block * op.block_rows
    end = min(row + op.block_rows, op.rows)
    weights, size = at(op.weights, op.offsets[panel]), op.offsets[panel + 1] - op.offsets[panel]

    # One tile is bound by memory, and fetches just ahead of itself. Several share out the next panel,
    # which then arrives while they compute.
    tiles = -((row - end) // TILE_ROWS)
    pace = -(-size // (op.depth * tiles))
    ahead = at(weights, _STREAM_AHEAD_BYTES if tiles == 1 else size)
    shares_widening = WIDENING_DELAYS and tiles >= _WORTH_WIDENING and op.weight_type in (BFLOAT16, FLOAT16)
    if shares_widening or op.weight_type >= FOUR_BITS:
        _widen_and_multiply(op, weights, row, end - row, panel, sums, ahead, pace)
        return
    if op.weight_type == COMPACT:
        plain = as_bytes(at(sums, _SUMS))
        flags = at(plain, 2 * PANEL * op.depth)
        source = read_flags(weights, op.depth, flags, tiles == 1)
        if tiles == 1:
            # A few lines at a time, so that reading never pauses for long.
            for line in range(0, op.depth, _STREAM_LINES):
                lines, x = min(_STREAM_LINES, op.depth - line), at(op.x, row * op.x_stride + line)
                source = expand(at(flags, line // GROUP_LINES), source, lines, op.floor, plain, True)
                multiply_bfloat16(end - row, x, op.x_stride, plain, lines, sums, PANEL, line > 0, plain, 0)
            _finish(op, sums, row, end - row, panel)
            return
        expand(flags, source, op.depth, op.floor, plain, False)
        weights = plain
    for left in range(tiles, 0, -1):
        rows = -((row - end) // left)
        x = at(op.x, row * op.x_stride)
        tile = rows, x, op.x_stride, weights, op.depth, sums, PANEL, False, ahead, pace
        if op.weight_type == FLOAT32:
            multiply_float32(*tile)
        elif op.weight_type == FLOAT16:
            multiply_float16(*tile)
        else:
            multiply_bfloat16(*tile)
        _finish(op, sums, row, rows, panel)
        row += rows
        ahead = at(ahead, pace * op.depth)
