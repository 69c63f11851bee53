"""Operations on each row by itself. A task is ROWS_PER_TASK rows."""

import math
from typing import NamedTuple

from triptych.kernels.cpu.jit import Floats, Ints, at, inlined, kernel, reader
from triptych.kernels.cpu.target import LANES
from triptych.kernels.cpu.vectors import (
    first_lane,
    fma,
    keep_first,
    load_within,
    splat,
    store_within,
    sum_lanes,
)

ROWS_PER_TASK = 16


class Normalisation(NamedTuple):
    x: Floats
    x_stride: int
    rows: int
    heads: int
    width: int
    weight: Floats
    bias: Floats
    centred: int
    epsilon: Floats
    add: int
    out: Floats
    out_stride: int


class Selection(NamedTuple):
    x: Floats
    x_stride: int
    chosen: Ints
    rows: int
    width: int
    out: Floats
    out_stride: int


class Rotation(NamedTuple):
    heads: Floats
    stride: int
    rows: int
    width: int
    positions: Ints
    table: Floats
    head_size: int


_read_normalisation, _read_selection = reader(Normalisation), reader(Selection)
_read_rotation = reader(Rotation)


@inlined
def copy_scaled(source: Floats, target: Floats, count: int, scale: float) -> None:
    for index in range(0, count, LANES):
        store_within(target, index, count, load_within(source, index, count) * splat(scale))


@kernel
def run_normalisation(operands: Ints, task: int) -> None:
    op = _read_normalisation(operands)
    for part in range(task * ROWS_PER_TASK * op.heads, min((task + 1) * ROWS_PER_TASK, op.rows) * op.heads):
        row, head = divmod(part, op.heads)
        x, out = (
            at(op.x, row * op.x_stride + head * op.width),
            at(op.out, row * op.out_stride + head * op.width),
        )
        mean = squares = splat(0.0)
        if op.centred:
            for index in range(0, op.width, LANES):
                mean = mean + load_within(x, index, op.width)
            mean = sum_lanes(mean) / splat(op.width)
        for index in range(0, op.width, LANES):
            deviation = keep_first(load_within(x, index, op.width) - mean, op.width - index, 0.0)
            squares = fma(deviation, deviation, squares)
        scale = splat(1 / math.sqrt(first_lane(sum_lanes(squares)) / op.width + op.epsilon[0]))
        for index in range(0, op.width, LANES):
            y = (load_within(x, index, op.width) - mean) * scale * load_within(op.weight, index, op.width)
            if op.centred:
                y = y + load_within(op.bias, index, op.width)
            if op.add:
                y = y + load_within(out, index, op.width)
            store_within(out, index, op.width, y)


@kernel
def run_selection(operands: Ints, task: int) -> None:
    op = _read_selection(operands)
    for row in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, op.rows)):
        copy_scaled(at(op.x, op.chosen[row] * op.x_stride), at(op.out, row * op.out_stride), op.width, 1.0)


@kernel
def run_rotation(operands: Ints, task: int) -> None:
    op = _read_rotation(operands)
    half = op.head_size // 2
    for row in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, op.rows)):
        angles = at(op.table, op.positions[row] * op.head_size)
        for index in range(0, half, LANES):
            cos, sin = load_within(angles, index, half), load_within(at(angles, half), index, half)
            for start in range(row * op.stride, row * op.stride + op.width, op.head_size):
                low, high = at(op.heads, start), at(op.heads, start + half)
                first, second = load_within(low, index, half), load_within(high, index, half)
                store_within(low, index, half, first * cos - second * sin)
                store_within(high, index, half, second * cos + first * sin)
