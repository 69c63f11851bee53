"""Paged attention that reads the KV cache's blocks in place, and the kernel that writes them.

A block holds NR positions. For one KV head, its keys are stored as [head_size, position], and its values as
[slice, position, NR], where a *slice* is NR of the head's dimensions. The keys and each slice of the values
are thus panels, which go through the same microkernel as weights do.

A task is one KV head over a few adjacent tokens. A *query* is one query head of one token.
"""

import math
from typing import NamedTuple

from triptych.kernels.cpu.activations import exp
from triptych.kernels.cpu.fp8 import load_fp8, store_fp8
from triptych.kernels.cpu.jit import (
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    as_bytes,
    as_floats,
    ceil_div,
    inlined,
    kernel,
    operands_reader,
)
from triptych.kernels.cpu.microkernel import microkernel_float32
from triptych.kernels.cpu.target import CACHE_LINE_BYTES, LANES, MR, NR
from triptych.kernels.cpu.vectors import (
    copy_scaled,
    first_lane,
    keep_first,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    zero_first,
)

BLOCK_SIZE = NR
MAX_QUERIES_PER_TASK = 8 * MR
"""Enough queries to pay for fetching a block, and few enough that their scores stay in the core's cache."""
_CACHE_LINE_FLOATS = CACHE_LINE_BYTES // 4
_CONCAT_POSITIONS = 64
"""The number of positions whose values are copied into one panel, if blocks are smaller than that.

Over fewer positions, the microkernel spends much of its time loading and storing its accumulators.
"""
_CONCAT_BLOCKS = _CONCAT_POSITIONS // BLOCK_SIZE
_MIN_QUERIES_TO_CONCAT = 4 * MR
"""The number of queries from which concatenating small blocks' values pays for the copy."""


class KVCacheWrite(NamedTuple):
    """The operands of `Kernels.write_kv_cache`. The strides of `keys` and `values` count floats."""

    keys: FloatPtr
    key_stride: int
    values: FloatPtr
    value_stride: int
    slot_mapping: IntPtr
    num_tokens: int
    tokens_per_task: int
    head_size: int
    key_cache: BytePtr
    value_cache: BytePtr
    block_stride_bytes: int
    head_stride_bytes: int
    element_size: int
    """The size in bytes of a cached number: 4 for float32, or 1 for FP8."""
    latent_size: int


class Attention(NamedTuple):
    """The operands of `Kernels.attention`. Strides count elements unless their names say bytes."""

    queries: FloatPtr
    query_stride: int
    num_tokens: int
    tokens_per_task: int
    num_queries_per_kv: int
    head_size: int
    key_cache: BytePtr
    value_cache: BytePtr
    """The cached values, or with MLA the cached keys again."""
    block_stride_bytes: int
    head_stride_bytes: int
    element_size: int
    """The size in bytes of a cached number: 4 for float32, or 1 for FP8."""
    latent_size: int
    seq_indices: IntPtr
    kv_lens: IntPtr
    kv_starts: IntPtr
    has_kv_starts: int
    sliding_window: int
    scale: FloatPtr
    """A pointer to the scale, since operands can only be integers and pointers."""
    block_tables: IntPtr
    block_table_stride: int
    out: FloatPtr
    out_stride: int


_read_kv_cache_write = operands_reader(KVCacheWrite)
_read_attention = operands_reader(Attention)


def scratch_floats(num_queries: int, head_size: int, num_blocks: int) -> int:
    """Returns the number of floats of scratch memory that a thread needs for one attention task."""
    # Each query has a scaled copy, an accumulator, its scores and its softmax denominator.
    floats_per_query = 2 * (head_size + NR) + num_blocks * BLOCK_SIZE + 2 * _CACHE_LINE_FLOATS
    copied_panel_rows = _CONCAT_POSITIONS + head_size + 2 * NR
    return num_queries * floats_per_query + copied_panel_rows * NR


@inlined
def _locate_task(task: int, num_tokens: int, tokens_per_task: int) -> tuple[int, int, int]:
    """Returns a task's KV head, its first token, and the token after its last.

    Consecutive tasks have the same head, so that a thread reads the same blocks again.
    """
    kv_head, index = divmod(task, ceil_div(num_tokens, tokens_per_task))
    return kv_head, index * tokens_per_task, min((index + 1) * tokens_per_task, num_tokens)


@kernel
def run_kv_cache_write(operands: IntPtr, task: int) -> None:
    """Computes one task of a `KVCacheWrite`."""
    op = _read_kv_cache_write(operands)
    kv_head, start, end = _locate_task(task, op.num_tokens, op.tokens_per_task)
    value_size = 0 if op.latent_size else op.head_size
    for token in range(start, end):
        block_id, position = divmod(op.slot_mapping[token], BLOCK_SIZE)
        block_offset = block_id * op.block_stride_bytes + kv_head * op.head_stride_bytes
        key_block = advance(op.key_cache, block_offset)
        value_block = advance(op.value_cache, block_offset)
        key = advance(op.keys, token * op.key_stride + kv_head * op.head_size)
        value = advance(op.values, token * op.value_stride + kv_head * op.head_size)
        if op.element_size == 1:
            for dim in range(op.head_size):
                store_fp8(advance(key_block, dim * BLOCK_SIZE + position), key[dim])
            for dim in range(value_size):
                slice_index, column = divmod(dim, NR)
                offset = (slice_index * BLOCK_SIZE + position) * NR + column
                store_fp8(advance(value_block, offset), value[dim])
        else:
            key_floats = as_floats(key_block)
            for dim in range(op.head_size):
                key_floats[dim * BLOCK_SIZE + position] = key[dim]
            for dim in range(0, value_size, NR):
                target = advance(as_floats(value_block), dim * BLOCK_SIZE + position * NR)
                copy_scaled(advance(value, dim), target, min(NR, op.head_size - dim), scale=1.0)


@inlined
def _block(op: Attention, cache: BytePtr, block_table: IntPtr, index: int) -> BytePtr:
    """Returns `cache`, which points into block 0, advanced to the same place in block_table[index]."""
    return advance(cache, block_table[index] * op.block_stride_bytes)


@inlined
def _float32_panel(op: Attention, cached: BytePtr, num_rows: int, buffer: FloatPtr) -> FloatPtr:
    """Returns a cached panel as float32: in place, or upcast from FP8 into `buffer`."""
    if op.element_size == 4:
        return as_floats(cached)
    for index in range(0, num_rows * NR, LANES):
        store(buffer, index, load_fp8(advance(cached, index)))
    return buffer


@inlined
def _value_panel(op: Attention, cached: BytePtr, num_columns: int, buffer: FloatPtr) -> FloatPtr:
    """Returns one slice of a block's values as a float32 panel. With MLA, it transposes the keys."""
    if not op.latent_size:
        return _float32_panel(op, cached, BLOCK_SIZE, buffer)
    keys = _float32_panel(op, cached, num_columns, advance(buffer, BLOCK_SIZE * NR))
    for column in range(num_columns):
        for position in range(BLOCK_SIZE):
            buffer[position * NR + column] = keys[column * BLOCK_SIZE + position]
    return buffer


@inlined
def _concat_value_panels(
    op: Attention,
    value_slice: BytePtr,
    block_table: IntPtr,
    num_blocks: int,
    num_columns: int,
    buffer: FloatPtr,
    out: FloatPtr,
) -> None:
    """Copies the same slice of several blocks' values into the single panel `out`."""
    for block in range(num_blocks):
        panel = _value_panel(op, _block(op, value_slice, block_table, block), num_columns, buffer)
        for index in range(0, BLOCK_SIZE * NR, LANES):
            store(out, block * BLOCK_SIZE * NR + index, load(panel, index))


@inlined
def _kv_start(op: Attention, token: int) -> int:
    """Returns the first position that a token attends to."""
    start = 0
    if op.has_kv_starts:
        start = op.kv_starts[token]
    elif op.sliding_window:
        start = op.kv_lens[token] - op.sliding_window
    return max(start, 0)


@inlined
def _softmax_numerators(scores: FloatPtr, start: int, end: int, length: int) -> float:
    """Replaces scores[start:end] with exp(score - max) and the rest of scores[:length] with zeros.

    Returns the sum, which is softmax's denominator. Masked positions add exactly zero to it, and the others
    keep their lanes when whole blocks are dropped, so its bits depend only on the scores in the range.
    """
    first_vector = start - start % LANES
    partial_vector = end - end % LANES

    for index in range(first_vector, start):
        scores[index] = -math.inf
    max_score = keep_first(load(scores, partial_vector), end - partial_vector, -math.inf)
    for index in range(first_vector, partial_vector, LANES):
        max_score = maximum(max_score, load(scores, index))
    max_score = reduce_max(max_score)

    for index in range(0, first_vector, LANES):
        store(scores, index, splat(0.0))
    # `exp` never quite reaches zero, so the vectors at both ends of the range are masked after it.
    numerators = keep_first(exp(load(scores, first_vector) - max_score), end - first_vector, 0.0)
    numerators = zero_first(numerators, start - first_vector)
    store(scores, first_vector, numerators)
    total = numerators
    for index in range(first_vector + LANES, partial_vector, LANES):
        numerators = exp(load(scores, index) - max_score)
        store(scores, index, numerators)
        total = total + numerators
    for index in range(max(partial_vector, first_vector + LANES), length, LANES):
        numerators = keep_first(exp(load(scores, index) - max_score), end - index, 0.0)
        store(scores, index, numerators)
        total = total + numerators
    return first_lane(reduce_sum(total))  # type: ignore[no-any-return]


@inlined
def _multiply_panel(
    m: int,
    k: int,
    a: FloatPtr,
    a_stride: int,
    panel: FloatPtr,
    c: FloatPtr,
    c_stride: int,
    accumulate: bool,
    next_panel: BytePtr,
) -> None:
    """Runs the microkernel over any number `m` of rows. Each tile prefetches a part of `next_panel`."""
    num_tiles = ceil_div(m, MR)
    prefetch_stride = ceil_div(4 * NR, num_tiles)
    for tile in range(num_tiles):
        row = tile * MR
        microkernel_float32(
            m=min(MR, m - row),
            k=k,
            a=advance(a, row * a_stride),
            a_stride=a_stride,
            panel=as_bytes(panel),
            c=advance(c, row * c_stride),
            c_stride=c_stride,
            accumulate=accumulate,
            prefetch_ptr=advance(next_panel, tile * prefetch_stride * k),
            prefetch_stride=prefetch_stride,
        )


@inlined
def _sequence_attention(op: Attention, kv_head: int, start: int, end: int, scratch: FloatPtr) -> None:
    """Computes attention for one KV head and the tokens `start` to `end`, which are of one sequence."""
    min_kv_start = _kv_start(op, start)
    max_kv_len = 0
    for token in range(start, end):
        min_kv_start = min(min_kv_start, _kv_start(op, token))
        max_kv_len = max(max_kv_len, op.kv_lens[token])
    # Whole blocks before every token's range are skipped, and positions below count from the next one.
    num_skipped_blocks = min_kv_start // BLOCK_SIZE
    first_position = num_skipped_blocks * BLOCK_SIZE
    num_positions = max_kv_len - first_position
    num_blocks = ceil_div(num_positions, BLOCK_SIZE)
    block_table = advance(op.block_tables, op.seq_indices[start] * op.block_table_stride + num_skipped_blocks)
    key_cache = advance(op.key_cache, kv_head * op.head_stride_bytes)
    value_cache = advance(op.value_cache, kv_head * op.head_stride_bytes)

    num_queries = (end - start) * op.num_queries_per_kv
    first_head = kv_head * op.num_queries_per_kv
    value_size = op.latent_size or op.head_size
    padded_head_size = ceil_div(op.head_size, NR) * NR
    # The extra cache line keeps the rows of scores from all falling into the same cache sets.
    scores_stride = num_blocks * BLOCK_SIZE + _CACHE_LINE_FLOATS

    concatenated_values = scratch
    panel_buffer = advance(concatenated_values, _CONCAT_POSITIONS * NR)
    queries = advance(panel_buffer, (op.head_size + 2 * NR) * NR)
    acc = advance(queries, num_queries * padded_head_size)
    scores = advance(acc, num_queries * padded_head_size)
    denominators = advance(scores, num_queries * scores_stride)

    # queries = Q * scale
    for query in range(num_queries):
        token, head = divmod(query, op.num_queries_per_kv)
        source = advance(op.queries, (start + token) * op.query_stride + (first_head + head) * op.head_size)
        copy_scaled(source, advance(queries, query * padded_head_size), op.head_size, op.scale[0])

    # scores = queries @ K.T
    for block in range(num_blocks):
        panel = _float32_panel(op, _block(op, key_cache, block_table, block), op.head_size, panel_buffer)
        if block + 1 == num_blocks:
            next_panel = _block(op, value_cache, block_table, 0)
        else:
            next_panel = _block(op, key_cache, block_table, block + 1)
        _multiply_panel(
            m=num_queries,
            k=op.head_size,
            a=queries,
            a_stride=padded_head_size,
            panel=panel,
            c=advance(scores, block * BLOCK_SIZE),
            c_stride=scores_stride,
            accumulate=False,
            next_panel=next_panel,
        )

    # scores = exp(scores - max), masked
    for query in range(num_queries):
        token = start + query // op.num_queries_per_kv
        denominators[query] = _softmax_numerators(
            advance(scores, query * scores_stride),
            start=_kv_start(op, token) - first_position,
            end=op.kv_lens[token] - first_position,
            length=num_positions,
        )

    # acc = scores @ V
    blocks_per_panel = _CONCAT_BLOCKS if num_queries >= _MIN_QUERIES_TO_CONCAT else 1
    for block in range(0, num_blocks, blocks_per_panel):
        k = min(blocks_per_panel * BLOCK_SIZE, num_positions - block * BLOCK_SIZE)
        for dim in range(0, value_size, NR):
            value_slice = advance(value_cache, dim * BLOCK_SIZE * op.element_size)
            num_columns = min(NR, value_size - dim)
            if blocks_per_panel == 1:
                panel = _value_panel(
                    op, _block(op, value_slice, block_table, block), num_columns, panel_buffer
                )
                next_panel = _block(op, value_slice, block_table, min(block + 1, num_blocks - 1))
            else:
                panel = concatenated_values
                _concat_value_panels(
                    op,
                    value_slice,
                    block_table=advance(block_table, block),
                    num_blocks=min(blocks_per_panel, num_blocks - block),
                    num_columns=num_columns,
                    buffer=panel_buffer,
                    out=panel,
                )
                # Each slice prefetches one whole block of those that are concatenated next.
                next_block = block + blocks_per_panel + dim // NR % blocks_per_panel
                next_panel = _block(op, value_cache, block_table, min(next_block, num_blocks - 1))
            _multiply_panel(
                m=num_queries,
                k=k,
                a=advance(scores, block * BLOCK_SIZE),
                a_stride=scores_stride,
                panel=panel,
                c=advance(acc, dim),
                c_stride=padded_head_size,
                accumulate=block > 0,
                next_panel=next_panel,
            )

    # out = acc / denominators
    for query in range(num_queries):
        token, head = divmod(query, op.num_queries_per_kv)
        target = advance(op.out, (start + token) * op.out_stride + (first_head + head) * value_size)
        copy_scaled(advance(acc, query * padded_head_size), target, value_size, 1 / denominators[query])


@kernel
def run_attention(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of an `Attention`, a sequence at a time."""
    op = _read_attention(operands)
    kv_head, start, task_end = _locate_task(task, op.num_tokens, op.tokens_per_task)
    while start < task_end:
        end = start + 1
        while end < task_end and op.seq_indices[end] == op.seq_indices[start]:
            end += 1
        _sequence_attention(op, kv_head, start, end, scratch)
        start = end
