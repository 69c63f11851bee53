"""Paged attention that reads blocks in place.

A block holds PANEL positions. Its keys are stored [head_size, position] and its values
[slice of the head, position, PANEL], so both are panels for the same tile that weights go through.
Strides are in bytes. A task is one KV head over a few adjacent rows.
"""

import math
from typing import NamedTuple

from triptych.kernels.cpu.codes import load_fp8, store_fp8
from triptych.kernels.cpu.functions import exp
from triptych.kernels.cpu.jit import Bytes, Floats, Ints, as_bytes, as_floats, at, inlined, kernel, reader
from triptych.kernels.cpu.rowwise import copy_scaled
from triptych.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from triptych.kernels.cpu.tile import CACHE_LINE, multiply_float32
from triptych.kernels.cpu.vectors import (
    first_lane,
    keep_first,
    load,
    max_lanes,
    maximum,
    splat,
    store,
    sum_lanes,
    zero_first,
)

QUERIES_PER_TASK = 8 * TILE_ROWS
"""Enough to pay for fetching a block, and few enough that their scores stay in the core's own cache."""
_LINE_FLOATS = CACHE_LINE // 4
_RUN_LINES = 64
"""Over fewer positions, a tile spends much of its time loading and storing its sums."""
_RUN_BLOCKS = _RUN_LINES // PANEL
_WORTH_JOINING = 4 * TILE_ROWS
"""The queries that repay copying small blocks' values together."""


class CacheWrite(NamedTuple):
    new_keys: Floats
    key_stride: int
    new_values: Floats
    value_stride: int
    slots: Ints
    rows: int
    task_rows: int
    kv_heads: int
    head_size: int
    keys: Bytes
    values: Bytes
    block_stride: int
    head_stride: int
    value_bytes: int
    latent_size: int


class Attention(NamedTuple):
    queries: Floats
    query_stride: int
    rows: int
    task_rows: int
    group: int
    head_size: int
    keys: Bytes
    values: Bytes
    block_stride: int
    head_stride: int
    value_bytes: int
    latent_size: int
    sequences: Ints
    lengths: Ints
    kv_starts: Ints
    has_kv_starts: int
    window: int
    scale: Floats
    block_tables: Ints
    table_stride: int
    out: Floats
    out_stride: int


_read_write, _read_attention = reader(CacheWrite), reader(Attention)


def scratch_floats(queries: int, head_size: int, blocks: int) -> int:
    """Room for the queries, their results, their sums of weights, their scores, and copied blocks."""
    copied_lines = _RUN_LINES + head_size + 2 * PANEL
    return queries * (2 * (head_size + PANEL) + blocks * PANEL + 2 * _LINE_FLOATS) + copied_lines * PANEL


@inlined
def _task_rows(task: int, rows: int, task_rows: int) -> tuple[int, int, int]:
    """A task's KV head and its range of rows. Neighbouring tasks share a head, and so its blocks."""
    head, part = divmod(task, -(-rows // task_rows))
    return head, part * task_rows, min((part + 1) * task_rows, rows)


@kernel
def run_cache_write(operands: Ints, task: int) -> None:
    op = _read_write(operands)
    head, start, end = _task_rows(task, op.rows, op.task_rows)
    for row in range(start, end):
        block, offset = divmod(op.slots[row], PANEL)
        place = block * op.block_stride + head * op.head_stride
        key = at(op.new_keys, row * op.key_stride + head * op.head_size)
        value = at(op.new_values, row * op.value_stride + head * op.head_size)
        valued = 0 if op.latent_size else op.head_size
        if op.value_bytes == 1:
            for index in range(op.head_size):
                store_fp8(at(op.keys, place + index * PANEL + offset), key[index])
            for index in range(valued):
                part, column = divmod(index, PANEL)
                store_fp8(at(op.values, place + (part * PANEL + offset) * PANEL + column), value[index])
            continue
        keys, values = as_floats(at(op.keys, place)), as_floats(at(op.values, place))
        for index in range(op.head_size):
            keys[index * PANEL + offset] = key[index]
        for index in range(0, valued, PANEL):
            target = at(values, (index + offset) * PANEL)
            copy_scaled(at(value, index), target, min(PANEL, op.head_size - index), 1.0)


@inlined
def _lines(op: Attention, stored: Bytes, lines: int, spare: Floats) -> Floats:
    """In place, unless they must be widened."""
    if op.value_bytes == 4:
        return as_floats(stored)
    for index in range(0, lines * PANEL, LANES):
        store(spare, index, load_fp8(at(stored, index)))
    return spare


@inlined
def _values(op: Attention, stored: Bytes, columns: int, spare: Floats) -> Floats:
    """One slice of a block's values. Those of a latent are its keys, turned."""
    if not op.latent_size:
        return _lines(op, stored, PANEL, spare)
    keys = _lines(op, stored, columns, at(spare, PANEL * PANEL))
    for column in range(columns):
        for position in range(PANEL):
            spare[position * PANEL + column] = keys[column * PANEL + position]
    return spare


@inlined
def _join_values(
    op: Attention, part: Bytes, table: Ints, blocks: int, columns: int, spare: Floats, joined: Floats
) -> None:
    """The same slice of several blocks, as one panel."""
    for block in range(blocks):
        panel = _values(op, at(part, table[block] * op.block_stride), columns, spare)
        for index in range(0, PANEL * PANEL, LANES):
            store(joined, block * PANEL * PANEL + index, load(panel, index))


@inlined
def _kv_start(op: Attention, token: int) -> int:
    """Returns the first position that a token attends to."""
    if op.has_kv_starts:
        return max(op.kv_starts[token], 0)  # type: ignore[no-any-return]
    return max(op.lengths[token] - op.window, 0) if op.window else 0


@inlined
def _weigh(scores: Floats, start: int, length: int, longest: int) -> float:
    """Turns scores into softmax's numerators, zero outside `start` to `length`, and returns their sum."""
    first = start - start % LANES
    whole = length - length % LANES
    for index in range(first, start):
        scores[index] = -math.inf
    top = keep_first(load(scores, whole), length - whole, -math.inf)
    for index in range(first, whole, LANES):
        top = maximum(top, load(scores, index))
    top = max_lanes(top)
    for index in range(0, first, LANES):
        store(scores, index, splat(0.0))
    # Our exponential never quite reaches zero.
    total = zero_first(keep_first(exp(load(scores, first) - top), length - first, 0.0), start - first)
    store(scores, first, total)
    for index in range(first + LANES, whole, LANES):
        weights = exp(load(scores, index) - top)
        store(scores, index, weights)
        total = total + weights
    for index in range(max(whole, first + LANES), longest, LANES):
        weights = keep_first(exp(load(scores, index) - top), length - index, 0.0)
        store(scores, index, weights)
        total = total + weights
    return first_lane(sum_lanes(total))  # type: ignore[no-any-return]


@inlined
def _multiply_block(
    count: int,
    x: Floats,
    x_stride: int,
    panel: Floats,
    depth: int,
    out: Floats,
    out_stride: int,
    resume: bool,
    coming: Bytes,
) -> None:
    tiles = -(-count // TILE_ROWS)
    pace = -(-4 * PANEL // tiles)
    for tile in range(tiles):
        row = tile * TILE_ROWS
        rows, ahead = min(TILE_ROWS, count - row), at(coming, tile * pace * depth)
        source, target = at(x, row * x_stride), at(out, row * out_stride)
        multiply_float32(
            rows, source, x_stride, as_bytes(panel), depth, target, out_stride, resume, ahead, pace
        )


@inlined
def _attend_sequence(op: Attention, head: int, start: int, end: int, scratch: Floats) -> None:
    count = (end - start) * op.group
    longest = 0
    earliest = _kv_start(op, start)
    for row in range(start, end):
        longest = max(longest, op.lengths[row])
        earliest = min(earliest, _kv_start(op, row))
    # Whole blocks before every token's range are never read.
    skipped = earliest - earliest % PANEL
    longest -= skipped
    blocks = -(-longest // PANEL)
    table = at(op.block_tables, op.sequences[start] * op.table_stride + skipped // PANEL)
    keys, values = at(op.keys, head * op.head_stride), at(op.values, head * op.head_stride)

    width = -(-op.head_size // PANEL) * PANEL
    # The extra line keeps rows of scores from all falling into the same cache sets.
    stride = blocks * PANEL + _LINE_FLOATS
    joined, spare = scratch, at(scratch, _RUN_LINES * PANEL)
    queries = at(spare, (op.head_size + 2 * PANEL) * PANEL)
    results, value_size = at(queries, count * width), op.latent_size or op.head_size
    scores = at(results, count * width)
    totals = at(scores, count * stride)

    for query in range(count):
        row, member = divmod(query, op.group)
        source = at(op.queries, (start + row) * op.query_stride + (head * op.group + member) * op.head_size)
        copy_scaled(source, at(queries, query * width), op.head_size, op.scale[0])
    for block in range(blocks):
        panel = _lines(op, at(keys, table[block] * op.block_stride), op.head_size, spare)
        last = block + 1 == blocks
        coming = (
            at(values, table[0] * op.block_stride) if last else at(keys, table[block + 1] * op.block_stride)
        )
        target = at(scores, block * PANEL)
        _multiply_block(count, queries, width, panel, op.head_size, target, stride, False, coming)
    for query in range(count):
        token = start + query // op.group
        own = at(scores, query * stride)
        totals[query] = _weigh(own, _kv_start(op, token) - skipped, op.lengths[token] - skipped, longest)
    run = _RUN_BLOCKS if count >= _WORTH_JOINING else 1
    for first in range(0, blocks, run):
        weights, depth = at(scores, first * PANEL), min(run * PANEL, longest - first * PANEL)
        for column in range(0, value_size, PANEL):
            part, columns = at(values, column * PANEL * op.value_bytes), min(PANEL, value_size - column)
            if run == 1:
                panel = _values(op, at(part, table[first] * op.block_stride), columns, spare)
                coming = at(part, table[min(first + 1, blocks - 1)] * op.block_stride)
            else:
                panel = joined
                _join_values(op, part, at(table, first), min(run, blocks - first), columns, spare, joined)
                # Each slice's turn fetches one whole block of the next run.
                following = min(first + run + column // PANEL % run, blocks - 1)
                coming = at(values, table[following] * op.block_stride)
            _multiply_block(
                count, weights, stride, panel, depth, at(results, column), width, first > 0, coming
            )
    for query in range(count):
        row, member = divmod(query, op.group)
        target = at(op.out, (start + row) * op.out_stride + (head * op.group + member) * value_size)
        copy_scaled(at(results, query * width), target, value_size, 1 / totals[query])


@kernel
def run_attention(operands: Ints, task: int, scratch: Floats) -> None:
    op = _read_attention(operands)
    head, start, end = _task_rows(task, op.rows, op.task_rows)
    while start < end:
        stop = start + 1
        while stop < end and op.sequences[stop] == op.sequences[start]:
            stop += 1
        _attend_sequence(op, head, start, stop, scratch)
        start = stop
