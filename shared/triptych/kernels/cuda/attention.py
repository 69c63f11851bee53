"""Paged attention in Triton.

A program takes one head and a tile of a sequence's rows or, in decoding and with MLA, one row and many heads.
Where that makes too few to fill the card, each takes a part of the positions, and the parts are merged.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.kernels.cuda.pieces import (
    Block,
    Number,
    Pointer,
    find_tile,
    most_tiles,
    padded,
    padded_counts,
    widen_fp8,
)
from triptych.kernels.cuda.runs import Runs
from triptych.kernels.interface import LayerKVCache

_ENOUGH_PROGRAMS, _MOST_PARTS, _SHORTEST_PART = 256, 16, 256
_NO_WINDOW = 2**30
_TILE_BYTES = 8192
"""Of keys. With it every form fits the 99 KiB of shared memory that the smallest cards give a program."""


@triton.jit
def _read(places: Block, inside: Block, like: Block, IS_FP8: tl.constexpr) -> Block:
    stored = tl.load(places, inside, 0)
    return widen_fp8(stored).to(like.dtype) if IS_FP8 else stored


@triton.jit(do_not_specialize=["table_stride", "runs"])
def _attend(
    queries: Pointer,
    queries_stride: Number,
    out: Pointer,
    out_stride: Number,
    parts: Pointer,
    keys: Pointer,
    values: Pointer,
    tables: Pointer,
    table_stride: Number,
    sequences: Pointer,
    lengths: Pointer,
    kv_starts: Pointer,
    counts: Pointer,
    runs: Number,
    window: Number,
    scale: Number,
    IS_FP8: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    REST: tl.constexpr,
    COUNTS: tl.constexpr,
) -> None:
    """Without `values`, the first SIZE of a key serve as one, and the rest of it is multiplied apart."""
    if counts is None:
        first, end = tl.program_id(0), tl.program_id(0) + 1
    else:
        _, first, end = find_tile(counts, runs, ROWS, COUNTS)
    if first < end:
        shares, lanes = (GROUP + HEADS - 1) // HEADS, tl.arange(0, ROWS * HEADS)[:, None]
        kv_head, in_group = tl.program_id(1) // shares, tl.program_id(1) % shares * HEADS + lanes % HEADS
        rows, heads = first.to(tl.int64) + lanes // HEADS, kv_head * GROUP + in_group
        live = (rows < end) & (in_group < GROUP)
        columns, own = tl.arange(0, WIDTH)[None, :], queries + rows * queries_stride + heads * KEY_SIZE
        query = tl.load(own + columns, live & (columns < SIZE), 0.0)
        if values is None:
            later = SIZE + tl.arange(0, REST)[None, :]
            query_rest = tl.load(own + later, live & (later < KEY_SIZE), 0.0)

        table, seen = tables + tl.load(sequences + first) * table_stride, tl.load(lengths + rows, live, 0)
        if kv_starts is None:
            starts, earliest = seen - window, tl.load(lengths + first) - window
        else:
            starts, earliest = tl.load(kv_starts + rows, live, 0), tl.load(kv_starts + first)
        low, high = tl.maximum(earliest, 0).to(tl.int32), tl.max(seen).to(tl.int32)
        share = tl.cdiv(high - low, tl.num_programs(2))
        low += tl.program_id(2) * share
        high = tl.minimum(high, low + share)

        # Finite, so that a row which has seen nothing yet makes no NaN.
        best = tl.full((ROWS * HEADS, 1), -1e30, tl.float32)
        total, sums = tl.zeros((ROWS * HEADS, 1), tl.float32), tl.zeros((ROWS * HEADS, WIDTH), tl.float32)
        for start in range(low, high, STEP):
            positions = start + tl.arange(0, STEP)
            slots = tl.load(table + positions // PAGE, positions < high, 0) * PAGE + positions % PAGE
            places, exist = ((slots * KV_HEADS + kv_head) * KEY_SIZE)[:, None], (positions < high)[:, None]
            key = _read(keys + places + columns, exist & (columns < SIZE), query, IS_FP8)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if values is None:
                key_rest = _read(keys + places + later, exist & (later < KEY_SIZE), query, IS_FP8)
                scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
                value = key
            else:
                value = _read(values + places + columns, exist & (columns < SIZE), query, IS_FP8)
            at = positions[None, :]
            scores = tl.where((at < high) & (at < seen) & (at >= starts), scores * scale, -float("inf"))
            raised = tl.maximum(best, tl.max(scores, 1)[:, None])
            weights, fading = tl.exp(scores - raised), tl.exp(best - raised)
            best, total = raised, total * fading + tl.sum(weights, 1)[:, None]
            sums = tl.dot(weights.to(value.dtype), value, sums * fading, input_precision="ieee")

        total = tl.maximum(total, 1e-30)
        if parts is None:
            tl.store(out + rows * out_stride + heads * SIZE + columns, sums / total, live & (columns < SIZE))
        else:
            part = ((rows * KV_HEADS * GROUP + heads) * tl.num_programs(2) + tl.program_id(2)) * (SIZE + 1)
            tl.store(parts + part + columns, sums / total, live & (columns < SIZE))
            tl.store(parts + part + SIZE, best + tl.log(total), live)


@triton.jit(do_not_specialize=["count"])
def _merge(
    parts: Pointer,
    count: Number,
    out: Pointer,
    out_stride: Number,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each part is its result, then the logarithm of its weight."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    numbers, columns = tl.arange(0, PARTS), tl.arange(0, WIDTH)
    own = parts + ((row * tl.num_programs(1) + head) * count + numbers) * (SIZE + 1)
    weights = tl.load(own + SIZE, numbers < count, -float("inf"))
    weights = tl.exp(weights - tl.max(weights))
    results = tl.load(own[:, None] + columns, (numbers < count)[:, None] & (columns < SIZE), 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * out_stride + head * SIZE + columns, merged, columns < SIZE)


def attend(queries: Tensor, cache: LayerKVCache, runs: Runs, out: Tensor, scale: float) -> None:
    spec, rows, page, tables = cache.spec, len(queries), cache.keys.shape[2], runs.block_tables
    kv_heads, key_size, size = (
        int(spec.num_kv_heads),
        int(spec.head_size),
        int(spec.latent_size or spec.head_size),
    )
    group = queries.shape[1] // key_size // kv_heads
    step = min(max(_TILE_BYTES // (padded(size) * queries.element_size()), 16), 64)
    if runs.max_query_len == 1 or spec.latent_size:
        counts, height, heads, tiles = None, 1, 16, rows
    else:
        counts, height, heads = runs.counts, min(2 * step, 64), 1
        tiles = most_tiles(rows, len(counts), height)
    programs, count = kv_heads * triton.cdiv(group, heads), 1
    if runs.max_query_len == 1:
        count = min(
            _MOST_PARTS, _ENOUGH_PROGRAMS // (rows * programs), tables.shape[1] * page // _SHORTEST_PART
        )
    parts = (
        queries.new_empty(rows, kv_heads * group, count, size + 1, dtype=torch.float32) if count > 1 else None
    )
    run_count = 0 if counts is None else len(counts)
    _attend[tiles, programs, max(count, 1)](
        *(queries, queries.stride(0), out, out.stride(0), parts),
        *(cache.keys, None if spec.latent_size else cache.values, tables, tables.stride(0)),
        *(runs.seq_indices, runs.kv_lens, runs.kv_starts),
        *(counts, run_count, int(runs.sliding_window) or _NO_WINDOW, scale),
        *(spec.is_fp8, page, kv_heads, group, key_size, size),
        *(height, heads, step, padded(size), padded(key_size - size), padded_counts(run_count)),
        num_stages=1 if spec.latent_size else 2,
    )
    if parts is not None:
        _merge[rows, kv_heads * group](parts, count, out, out.stride(0), size, _MOST_PARTS, padded(size))
