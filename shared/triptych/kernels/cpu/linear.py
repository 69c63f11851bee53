"""Matrix products with their bias, activation and residual. A task is one block of rows times one panel."""

from typing import NamedTuple

from triptych.kernels.cpu.functions import gelu, gelu_tanh, silu
from triptych.kernels.cpu.jit import Bytes, Floats, Ints, at, inlined, kernel, reader
from triptych.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from triptych.kernels.cpu.tile import multiply_bfloat16, multiply_float16, multiply_float32
from triptych.kernels.cpu.vectors import load, load_within, store_within
from triptych.kernels.interface import Activation

FLOAT32, BFLOAT16, FLOAT16 = range(3)
SCRATCH_FLOATS = TILE_ROWS * PANEL
_GELU, _GELU_TANH, _SWIGLU = int(Activation.GELU), int(Activation.GELU_TANH), int(Activation.SWIGLU)
_STREAM_AHEAD_BYTES = 4096


class Product(NamedTuple):
    x: Floats
    x_stride: int
    rows: int
    block_rows: int
    depth: int
    weights: Bytes
    weight_type: int
    panels: int
    bias: Floats
    activation: int
    out: Floats
    out_stride: int
    columns: int
    add: int


_read = reader(Product)


@inlined
def _finish(op: Product, sums: Floats, first_row: int, rows: int, panel: int) -> None:
    width = PANEL // 2 if op.activation == _SWIGLU else PANEL
    bias = at(op.bias, panel * PANEL)
    columns = min(width, op.columns - panel * width)
    for row in range(rows):
        out = at(op.out, (first_row + row) * op.out_stride + panel * width)
        for column in range(0, columns, LANES):
            y = load(sums, row * PANEL + column) + load(bias, column)
            if op.activation == _SWIGLU:
                y = silu(y) * (load(sums, row * PANEL + width + column) + load(bias, width + column))
            elif op.activation == _GELU_TANH:
                y = gelu_tanh(y)
            elif op.activation == _GELU:
                y = gelu(y)
            if op.add:
                y = y + load_within(out, column, columns)
            store_within(out, column, columns, y)


@kernel
def run_product(operands: Ints, task: int, sums: Floats) -> None:
    op = _read(operands)
    block, panel = divmod(task, op.panels)
    row = block * op.block_rows
    end = min(row + op.block_rows, op.rows)
    line_bytes = PANEL * (4 if op.weight_type == FLOAT32 else 2)
    weights = at(op.weights, panel * op.depth * line_bytes)

    # One tile is bound by memory, and fetches just ahead of itself. Several share out the next panel,
    # which then arrives while they compute.
    tiles = -((row - end) // TILE_ROWS)
    pace = -(-line_bytes // tiles)
    ahead = at(weights, _STREAM_AHEAD_BYTES if tiles == 1 else op.depth * line_bytes)
    for left in range(tiles, 0, -1):
        rows = -((row - end) // left)
        x = at(op.x, row * op.x_stride)
        tile = rows, x, op.x_stride, weights, op.depth, sums, PANEL, False, ahead, pace
        if op.weight_type == BFLOAT16:
            multiply_bfloat16(*tile)
        elif op.weight_type == FLOAT16:
            multiply_float16(*tile)
        else:
            multiply_float32(*tile)
        _finish(op, sums, row, rows, panel)
        row += rows
        ahead = at(ahead, pace * op.depth)
