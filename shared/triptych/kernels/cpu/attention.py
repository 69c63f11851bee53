"""Paged attention that reads the KV cache's blocks in place, a chunk of positions at a time.

A *query* is one query head of one token. A task is one KV head and some adjacent queries of those that share
it. In an integer cache, queries and softmax's weights are rounded to int16, and both products are integer.
"""

import math
from typing import NamedTuple

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.cpu.jit import (
    FloatPtr,
    IntPtr,
    advance,
    as_bytes,
    as_ints,
    ceil_div,
    float_ptr,
    inlined,
    kernel,
    operands_reader,
    prefetch,
    standalone,
)
from triptych.kernels.cpu.kv_cache import BLOCK_SIZE, ELEMENT_SIZES, INT16, PAIRED_ROWS, integer_scale
from triptych.kernels.cpu.paged_gemm import BUFFER_FLOATS, blocks_in_flight, paged_gemm
from triptych.kernels.cpu.paged_microkernel import A_COLUMNS, A_STRIDE, MAX_TILE_COLUMNS
from triptych.kernels.cpu.softmax import (
    MAX_INTEGER_WEIGHT,
    STATE_FLOATS,
    STEP,
    denominator,
    float_weights,
    integer_weights,
    pair_int16,
    reset_state,
)
from triptych.kernels.cpu.target import CACHE_LINE_BYTES, LANES, MR, NR
from triptych.kernels.cpu.vectors import (
    copy_scaled,
    first_lane,
    keep_first,
    load,
    masked_load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)

_MAX_QUERIES_PER_TASK = 8 * MR
"""Enough queries to pay for fetching a block, and few enough that they stay in the L1 cache."""
_MIN_TASKS_PER_THREAD = 4
"""Tasks grow only while there are still this many, enough to balance the threads' loads."""
_CHUNK_POSITIONS = A_COLUMNS
"""The positions whose scores are held at once, so that those stay in the core's cache at any length."""
_CHUNK_BLOCKS = _CHUNK_POSITIONS // BLOCK_SIZE
_CACHE_LINE_FLOATS = CACHE_LINE_BYTES // 4
_LOG2_E = math.log2(math.e)


class Attention(NamedTuple):
    """The operands of `Kernels.attention`. `KVCacheWrite` describes those of the cache."""

    queries: FloatPtr
    query_stride: int
    num_tokens: int
    queries_per_task: int
    num_queries_per_kv: int
    head_size: int
    latent_size: int
    cache_address: int
    cache_format: int
    block_stride_bytes: int
    head_stride_bytes: int
    values_offset: int
    scales_offset: int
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


class _Buffers(NamedTuple):
    """The parts of a thread's scratch memory that follow `paged_gemm`'s."""

    kv_scales: FloatPtr
    queries: FloatPtr
    sums: FloatPtr
    sums_stride: int
    scores: FloatPtr
    states: FloatPtr
    query_scales: FloatPtr
    blocks: IntPtr
    """The addresses of a chunk's keys, of its values and of the next keys, which are read in that order."""
    square_offsets: IntPtr
    """The bytes from the start of a block's keys, or values, to each of their squares."""


_read_attention = operands_reader(Attention)


def queries_per_task(num_tokens: int, num_kv_heads: int, num_queries_per_kv: int, num_threads: int) -> int:
    """Returns the size of a task. One token's queries are divided only if threads would otherwise be idle."""
    num_token_heads = max(num_tokens * num_kv_heads, 1)
    if num_token_heads < num_threads:
        return cdiv(num_queries_per_kv, num_threads // num_token_heads)
    balanced_tokens = num_token_heads // (_MIN_TASKS_PER_THREAD * num_threads)
    return max(min(_MAX_QUERIES_PER_TASK // num_queries_per_kv, balanced_tokens), 1) * num_queries_per_kv


def scratch_floats(num_queries: int, head_size: int) -> int:
    """Returns the number of floats of scratch memory that a thread needs for one attention task."""
    row_floats = head_size + MAX_TILE_COLUMNS + _CACHE_LINE_FLOATS
    floats_per_query = row_floats + (cdiv(head_size, A_COLUMNS) + 1) * A_STRIDE + STATE_FLOATS + 1
    offsets_floats = 2 * (3 * _CHUNK_BLOCKS + cdiv(head_size, NR) + 1)
    return BUFFER_FLOATS + 2 * _CHUNK_POSITIONS + num_queries * floats_per_query + offsets_floats + 2


@inlined
def _divide_scratch(scratch: FloatPtr, num_queries: int, head_size: int) -> _Buffers:
    sums_stride = ceil_div(head_size, MAX_TILE_COLUMNS) * MAX_TILE_COLUMNS + _CACHE_LINE_FLOATS
    kv_scales = advance(scratch, BUFFER_FLOATS)
    queries = advance(kv_scales, 2 * _CHUNK_POSITIONS)
    sums = advance(queries, ceil_div(head_size, A_COLUMNS) * num_queries * A_STRIDE)
    scores = advance(sums, num_queries * sums_stride)
    states = advance(scores, num_queries * A_STRIDE)
    query_scales = advance(states, num_queries * STATE_FLOATS)
    blocks = as_ints(advance(query_scales, num_queries + num_queries % 2))
    square_offsets = advance(blocks, 3 * _CHUNK_BLOCKS)
    return _Buffers(
        kv_scales, queries, sums, sums_stride, scores, states, query_scales, blocks, square_offsets
    )


@inlined
def _kv_start(op: Attention, token: int) -> int:
    """Returns the first position that a token attends to."""
    start = 0
    if op.has_kv_starts:
        start = op.kv_starts[token]
    elif op.sliding_window:
        start = op.kv_lens[token] - op.sliding_window
    return max(start, 0)


@kernel
def _locate_blocks(op: Attention, kv_head: int, token: int, start: int, end: int, out: IntPtr) -> None:
    """Writes the addresses of a head's keys in the blocks from position `start` on, for a whole chunk.

    The last block below position `end` stands in for those after it.
    """
    block_table = advance(op.block_tables, op.seq_indices[token] * op.block_table_stride)
    head = op.cache_address + kv_head * op.head_stride_bytes
    for index in range(_CHUNK_BLOCKS):
        block = min(start // BLOCK_SIZE + index, (end - 1) // BLOCK_SIZE)
        out[index] = head + block_table[block] * op.block_stride_bytes


@kernel
def _gather_scales(
    blocks: IntPtr, next_blocks: IntPtr, scales_offset: int, length: int, max_scale: float, out: FloatPtr
) -> float:
    """Copies the scales of a chunk's keys to `out`, and those of its values to out[_CHUNK_POSITIONS:].

    Returns the largest of `max_scale` and the values' scales, which becomes MAX_INTEGER_WEIGHT in the copy.
    """
    value_scales = advance(out, _CHUNK_POSITIONS)
    padded_length = ceil_div(length, STEP) * STEP
    largest = splat(max_scale)
    total = splat(0.0)
    for index in range(0, padded_length, LANES):
        block, position = divmod(index, BLOCK_SIZE)
        scales = float_ptr(blocks[block] + scales_offset)
        prefetch(as_bytes(advance(float_ptr(next_blocks[block] + scales_offset), 2 * position)))
        store(out, index, keep_first(load(scales, position), length - index, 1.0))
        vector = keep_first(load(scales, BLOCK_SIZE + position), length - index, 0.0)
        store(value_scales, index, vector)
        largest = maximum(largest, vector)
        total = total + vector
    # A NaN must reach the output, though the weights are integers.
    largest = reduce_max(largest) + reduce_sum(total) * splat(0.0)
    factor = splat(MAX_INTEGER_WEIGHT) / largest
    for index in range(0, padded_length, LANES):
        store(value_scales, index, load(value_scales, index) * factor)
    return first_lane(largest)  # type: ignore[no-any-return]


@inlined
def _load_queries(op: Attention, kv_head: int, start: int, num_queries: int, buffers: _Buffers) -> None:
    """Copies queries from `start` on as `paged_gemm` takes them, scaled for a softmax in base 2."""
    scale = op.scale[0] * _LOG2_E
    page_floats = num_queries * A_STRIDE
    for query in range(num_queries):
        token, head = divmod(start + query, op.num_queries_per_kv)
        head += kv_head * op.num_queries_per_kv
        source = advance(op.queries, token * op.query_stride + head * op.head_size)
        target = advance(buffers.queries, query * A_STRIDE)
        if op.cache_format >= INT16:
            query_scale = integer_scale(source, op.head_size, 0.0)
            buffers.query_scales[query] = query_scale * scale
            for dim in range(0, op.head_size, PAIRED_ROWS):
                low = masked_load(source, dim, op.head_size)
                high = masked_load(source, dim + LANES, op.head_size)
                page, index = divmod(dim // 2, A_COLUMNS)
                store(target, page * page_floats + index, pair_int16(low, high, splat(1 / query_scale)))
        else:
            for dim in range(0, op.head_size, LANES):
                page, index = divmod(dim, A_COLUMNS)
                store(
                    target, page * page_floats + index, masked_load(source, dim, op.head_size) * splat(scale)
                )


@inlined
def _scores_to_weights(
    op: Attention,
    start: int,
    num_queries: int,
    chunk_start: int,
    chunk_end: int,
    sums_factor: float,
    buffers: _Buffers,
) -> None:
    """Masks a chunk's scores for the queries from `start` on, and takes them through the online softmax."""
    length = ceil_div(chunk_end - chunk_start, STEP) * STEP
    value_size = op.latent_size or op.head_size
    token, head = divmod(start, op.num_queries_per_kv)
    for query in range(num_queries):
        scores = advance(buffers.scores, query * A_STRIDE)
        for index in range(min(_kv_start(op, token) - chunk_start, length)):
            scores[index] = -math.inf
        end = max(min(op.kv_lens[token], chunk_end) - chunk_start, 0)
        for index in range(end - end % LANES, length, LANES):
            store(scores, index, keep_first(load(scores, index), end - index, -math.inf))

        state = advance(buffers.states, query * STATE_FLOATS)
        sums = advance(buffers.sums, query * buffers.sums_stride)
        if op.cache_format >= INT16:
            integer_weights(
                scores,
                length,
                state,
                sums,
                value_size,
                query_scale=buffers.query_scales[query],
                key_scales=buffers.kv_scales,
                value_scales=advance(buffers.kv_scales, _CHUNK_POSITIONS),
                sums_factor=sums_factor,
            )
        else:
            float_weights(scores, length, state, sums, value_size)
        head += 1
        if head == op.num_queries_per_kv:
            head = 0
            token += 1


@inlined
def _sequence_attention(op: Attention, kv_head: int, start: int, end: int, scratch: FloatPtr) -> None:
    """Computes attention for one KV head and its queries `start` to `end`, which are of one sequence."""
    first_token = start // op.num_queries_per_kv
    last_token = (end - 1) // op.num_queries_per_kv
    min_kv_start = _kv_start(op, first_token)
    max_kv_len = 0
    for token in range(first_token, last_token + 1):
        min_kv_start = min(min_kv_start, _kv_start(op, token))
        max_kv_len = max(max_kv_len, op.kv_lens[token])

    num_queries = end - start
    value_size = op.latent_size or op.head_size
    buffers = _divide_scratch(scratch, num_queries, op.head_size)
    for index in range(ceil_div(op.head_size, NR)):
        buffers.square_offsets[index] = index * NR * NR * ELEMENT_SIZES[op.cache_format]
    _load_queries(op, kv_head, start, num_queries, buffers)
    for query in range(num_queries):
        reset_state(advance(buffers.states, query * STATE_FLOATS))
    for index in range(0, num_queries * buffers.sums_stride, LANES):
        store(buffers.sums, index, splat(0.0))

    # Whole blocks before every token's range are skipped, but chunks end at the same places in any batch.
    chunk_start = min_kv_start - min_kv_start % BLOCK_SIZE
    max_value_scale = 0.0
    while chunk_start < max_kv_len:
        chunk_end = min(chunk_start - chunk_start % _CHUNK_POSITIONS + _CHUNK_POSITIONS, max_kv_len)
        length = chunk_end - chunk_start
        num_blocks = ceil_div(length, BLOCK_SIZE)
        lookahead = min(blocks_in_flight(op.cache_format, num_queries), num_blocks)
        key_blocks = buffers.blocks
        value_blocks = advance(key_blocks, num_blocks)
        next_blocks = advance(value_blocks, num_blocks)
        _locate_blocks(op, kv_head, first_token, chunk_start, chunk_end, key_blocks)
        for index in range(num_blocks):
            value_blocks[index] = key_blocks[index] + op.values_offset
        if chunk_end < max_kv_len:
            _locate_blocks(op, kv_head, first_token, chunk_end, max_kv_len, next_blocks)
        else:
            # The thread will most likely go on to the next token, or after the last one to the next head.
            wraps, token = divmod(last_token + 1, op.num_tokens)
            _locate_blocks(op, kv_head + wraps, token, _kv_start(op, token), op.kv_lens[token], next_blocks)

        # scores = queries @ K.T
        key_bytes = op.values_offset or op.scales_offset
        paged_gemm(
            op.cache_format,
            m=num_queries,
            k=op.head_size,
            n=length,
            a=buffers.queries,
            row_offsets=buffers.square_offsets,
            column_offsets=key_blocks,
            is_values=False,
            is_transposed=False,
            prefetch_blocks=advance(key_blocks, lookahead),
            num_prefetch_blocks=num_blocks,
            prefetch_bytes=key_bytes,
            c=buffers.scores,
            c_stride=A_STRIDE,
            buffer=scratch,
        )

        # In an integer cache, the sums count in units of the largest scale of a value so far.
        sums_factor = max_value_scale
        if op.cache_format >= INT16:
            max_value_scale = _gather_scales(
                key_blocks, next_blocks, op.scales_offset, length, max_value_scale, buffers.kv_scales
            )
            sums_factor /= max_value_scale
        _scores_to_weights(op, start, num_queries, chunk_start, chunk_end, sums_factor, buffers)

        # sums += weights @ V
        paged_gemm(
            op.cache_format,
            m=num_queries,
            k=length,
            n=value_size,
            a=buffers.scores,
            row_offsets=value_blocks,
            column_offsets=buffers.square_offsets,
            is_values=True,
            is_transposed=op.latent_size > 0,
            prefetch_blocks=advance(value_blocks, lookahead),
            num_prefetch_blocks=num_blocks,
            prefetch_bytes=op.scales_offset - op.values_offset,
            c=buffers.sums,
            c_stride=buffers.sums_stride,
            buffer=scratch,
        )
        chunk_start = chunk_end

    # out = sums / denominators
    unit = max_value_scale / MAX_INTEGER_WEIGHT if op.cache_format >= INT16 else 1.0
    for query in range(num_queries):
        token, head = divmod(start + query, op.num_queries_per_kv)
        head += kv_head * op.num_queries_per_kv
        target = advance(op.out, token * op.out_stride + head * value_size)
        total = denominator(advance(buffers.states, query * STATE_FLOATS))
        copy_scaled(advance(buffers.sums, query * buffers.sums_stride), target, value_size, unit / total)


@standalone
def run_attention(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of an `Attention`, a sequence at a time.

    Consecutive tasks have the same head, so that a thread reads the same blocks again.
    """
    op = _read_attention(operands)
    group_size = op.num_queries_per_kv
    num_queries = op.num_tokens * group_size
    kv_head, index = divmod(task, ceil_div(num_queries, op.queries_per_task))
    start = index * op.queries_per_task
    task_end = min(start + op.queries_per_task, num_queries)
    while start < task_end:
        first_token = start // group_size
        end_token = first_token + 1
        while end_token * group_size < task_end and op.seq_indices[end_token] == op.seq_indices[first_token]:
            end_token += 1
        end = min(end_token * group_size, task_end)
        _sequence_attention(op, kv_head, start, end, scratch)
        start = end
