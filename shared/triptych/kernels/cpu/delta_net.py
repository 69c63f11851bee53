"""The gated delta net: its causal convolution, and the delta rule with its norms.

Both run token by token, so a result does not depend on where chunks were cut. A task is a slice of channels
or a head, for the sequences that start within a range of the batch's tokens. Strides count floats.

The convolution's tail is stored as [kernel_size - 1, num_channels]. A head's matrix is stored as *strips* of
STRIP_WIDTH columns, each [key_head_dim, STRIP_WIDTH]. Columns never mix, so a strip stays in the first-level
cache while all of a sequence's tokens pass over it.
"""

import math
from typing import NamedTuple

from triptych.kernels.cpu.activations import silu
from triptych.kernels.cpu.jit import (
    FloatPtr,
    IntPtr,
    advance,
    ceil_div,
    inlined,
    kernel,
    operands_reader,
    standalone,
)
from triptych.kernels.cpu.target import LANES
from triptych.kernels.cpu.vectors import (
    copy_scaled,
    first_lane,
    fma,
    load,
    masked_load,
    masked_store,
    reduce_sum,
    splat,
    store,
)
from triptych.kernels.interface import L2_NORM_EPS

CHANNELS_PER_TASK = 256
MAX_TOKEN_RANGES = 8
"""A batch's tokens are divided into at most this many ranges. A range inside a sequence is an idle task."""
STRIP_WIDTH = 2 * LANES

# The factors that are computed once for each token of a head, in the order that scratch memory holds them.
_QUERY_SCALE, _KEY_SCALE, _BETA, _DECAY = range(4)
_NUM_FACTORS = 4
_MIN_LOG_DECAY = -60.0
"""A stronger decay leaves as little of the state, and would make denormals, which are slow."""


class CausalConv1d(NamedTuple):
    """The operands of out[num_tokens, num_channels] = silu(x convolved with weight[kernel_size, :])."""

    x: FloatPtr
    x_stride: int
    num_channels: int
    weight: FloatPtr
    kernel_size: int
    out: FloatPtr
    out_stride: int
    # The rest is as in `DeltaRule`.
    num_tokens: int
    tokens_per_task: int
    seq_indices: IntPtr
    kv_lens: IntPtr
    block_tables: IntPtr
    block_table_stride: int
    blocks: FloatPtr
    block_floats: int
    state_offset: int


class DeltaRule(NamedTuple):
    """The operands of `Kernels.gated_delta_rule`."""

    qkv: FloatPtr
    qkv_stride: int
    ba: FloatPtr
    ba_stride: int
    z: FloatPtr
    z_stride: int
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    decay_rates: FloatPtr
    dt_bias: FloatPtr
    norm_weight: FloatPtr
    norm_eps: FloatPtr
    out: FloatPtr
    out_stride: int
    num_tokens: int
    tokens_per_task: int
    seq_indices: IntPtr
    kv_lens: IntPtr
    block_tables: IntPtr
    block_table_stride: int
    blocks: FloatPtr
    block_floats: int
    state_offset: int


_read_causal_conv1d = operands_reader(CausalConv1d)
_read_delta_rule = operands_reader(DeltaRule)


def conv_scratch_floats(kernel_size: int) -> int:
    """The scratch memory of a `CausalConv1d` task: its channels of a tail."""
    return (kernel_size - 1) * CHANNELS_PER_TASK


def delta_rule_scratch_floats(key_head_dim: int, num_tokens: int) -> int:
    """The scratch memory of a `DeltaRule` task: a strip, and the tokens' factors."""
    return key_head_dim * STRIP_WIDTH + num_tokens * _NUM_FACTORS


# Sequences and their paged states


@inlined
def _split_task(op: CausalConv1d | DeltaRule, task: int) -> tuple[int, int, int]:
    """Returns a task's head or slice of channels, its range's first token, and the token after its last."""
    part, token_range = divmod(task, ceil_div(op.num_tokens, op.tokens_per_task))
    first_token = token_range * op.tokens_per_task
    return part, first_token, min(first_token + op.tokens_per_task, op.num_tokens)


@inlined
def _starts_sequence(op: CausalConv1d | DeltaRule, token: int) -> bool:
    return token == 0 or bool(op.seq_indices[token] != op.seq_indices[token - 1])


@inlined
def _sequence_end(op: CausalConv1d | DeltaRule, start: int) -> int:
    """Returns the token after the last of the sequence that starts at the token `start`."""
    end = start + 1
    while end < op.num_tokens and not _starts_sequence(op, end):
        end += 1
    return end


@inlined
def _locate(op: CausalConv1d | DeltaRule, start: int, index: int) -> tuple[FloatPtr, int]:
    """Returns where element `index` of a sequence's state lies, and how many its block holds from there."""
    table_index, offset = divmod(op.state_offset + index, op.block_floats)
    block_id = op.block_tables[op.seq_indices[start] * op.block_table_stride + table_index]
    return advance(op.blocks, block_id * op.block_floats + offset), op.block_floats - offset


@inlined
def _fill_zeros(target: FloatPtr, count: int) -> None:
    for index in range(0, count, LANES):
        masked_store(target, index, count, splat(0.0))


@kernel
def _read_state(op: CausalConv1d | DeltaRule, start: int, index: int, count: int, target: FloatPtr) -> None:
    """Copies `count` elements of a sequence's state to `target`. A new sequence's are zeros."""
    if op.kv_lens[start] == 1:
        _fill_zeros(target, count)
        return
    done = 0
    while done < count:
        stored, room = _locate(op, start, index + done)
        copy_scaled(stored, advance(target, done), min(room, count - done), scale=1.0)
        done += room


@kernel
def _write_state(op: CausalConv1d | DeltaRule, start: int, index: int, count: int, source: FloatPtr) -> None:
    """Copies `count` elements from `source` into a sequence's state."""
    done = 0
    while done < count:
        stored, room = _locate(op, start, index + done)
        copy_scaled(advance(source, done), stored, min(room, count - done), scale=1.0)
        done += room


# The convolution


@inlined
def _conv_input(op: CausalConv1d, x: FloatPtr, tail: FloatPtr, start: int, token: int) -> FloatPtr:
    """Returns a token's inputs. Those from before the sequence's first token `start` are in the tail."""
    if token >= start:
        return advance(x, token * op.x_stride)
    return advance(tail, (token - start + op.kernel_size - 1) * CHANNELS_PER_TASK)


@standalone
def run_causal_conv1d(operands: IntPtr, task: int, tail: FloatPtr) -> None:
    """Computes one task of a `CausalConv1d`, with the scratch memory `tail`."""
    op = _read_causal_conv1d(operands)
    part, first_token, end_token = _split_task(op, task)
    channel = part * CHANNELS_PER_TASK
    width = min(CHANNELS_PER_TASK, op.num_channels - channel)
    tail_length = op.kernel_size - 1
    x = advance(op.x, channel)
    for start in range(first_token, end_token):
        if not _starts_sequence(op, start):
            continue
        end = _sequence_end(op, start)
        for row in range(tail_length):
            tail_row = advance(tail, row * CHANNELS_PER_TASK)
            _read_state(op, start, row * op.num_channels + channel, width, tail_row)
        for token in range(start, end):
            out = advance(op.out, token * op.out_stride + channel)
            for index in range(0, width, LANES):
                total = splat(0.0)
                for tap in range(op.kernel_size):
                    inputs = _conv_input(op, x, tail, start, token - tail_length + tap)
                    weights = advance(op.weight, tap * op.num_channels + channel)
                    total = fma(masked_load(inputs, index, width), masked_load(weights, index, width), total)
                masked_store(out, index, width, silu(total))
        for row in range(tail_length):
            inputs = _conv_input(op, x, tail, start, end - tail_length + row)
            _write_state(op, start, row * op.num_channels + channel, width, inputs)


# The delta rule


@inlined
def _sum_of_squares(x: FloatPtr, size: int) -> float:
    squares = splat(0.0)
    for index in range(0, size, LANES):
        vector = masked_load(x, index, size)
        squares = fma(vector, vector, squares)
    return first_lane(reduce_sum(squares))  # type: ignore[no-any-return]


@inlined
def _query_and_key(op: DeltaRule, head: int, token: int) -> tuple[FloatPtr, FloatPtr]:
    """Returns the query and the key that the value head `head` uses for a token."""
    key_head = head * op.num_key_heads // op.num_value_heads
    query = advance(op.qkv, token * op.qkv_stride + key_head * op.key_head_dim)
    return query, advance(query, op.num_key_heads * op.key_head_dim)


@kernel
def _compute_factors(op: DeltaRule, head: int, token: int, factors: FloatPtr) -> None:
    """Writes a token's factors for one head. Queries and keys are never normalized themselves."""
    size = op.key_head_dim
    query, key = _query_and_key(op, head, token)
    factors[_QUERY_SCALE] = 1 / math.sqrt((_sum_of_squares(query, size) + L2_NORM_EPS) * size)
    factors[_KEY_SCALE] = 1 / math.sqrt(_sum_of_squares(key, size) + L2_NORM_EPS)
    b = op.ba[token * op.ba_stride + head]
    a = op.ba[token * op.ba_stride + op.num_value_heads + head] + op.dt_bias[head]
    factors[_BETA] = 1 / (1 + math.exp(-b))
    softplus = max(a, 0.0) + math.log1p(math.exp(-abs(a)))
    factors[_DECAY] = math.exp(max(-op.decay_rates[head] * softplus, _MIN_LOG_DECAY))


@kernel
def _update_strip(
    op: DeltaRule, head: int, column: int, start: int, end: int, all_factors: FloatPtr, strip: FloatPtr
) -> None:
    """Passes the tokens from `start` to `end` over a strip, and writes its columns of their raw outputs."""
    width = op.value_head_dim - column
    out_column = head * op.value_head_dim + column
    value_column = 2 * op.num_key_heads * op.key_head_dim + out_column

    # What the strip recalls for a token's key, in its left and its right vector of columns.
    recalled_left = recalled_right = splat(0.0)
    _, key = _query_and_key(op, head, start)
    for row in range(op.key_head_dim):
        key_element = splat(key[row])
        recalled_left = fma(key_element, load(strip, row * STRIP_WIDTH), recalled_left)
        recalled_right = fma(key_element, load(strip, row * STRIP_WIDTH + LANES), recalled_right)

    for token in range(start, end):
        factors = advance(all_factors, token * _NUM_FACTORS)
        decay = splat(factors[_DECAY])
        recall_scale = splat(factors[_KEY_SCALE]) * decay
        update_scale = splat(factors[_KEY_SCALE] * factors[_BETA])
        value = advance(op.qkv, token * op.qkv_stride + value_column)
        update_left = (masked_load(value, 0, width) - recalled_left * recall_scale) * update_scale
        update_right = (masked_load(value, LANES, width) - recalled_right * recall_scale) * update_scale

        # One pass updates the strip, queries it, and recalls for the next key with the sums used above.
        query, key = _query_and_key(op, head, token)
        next_key = advance(key, op.qkv_stride if token + 1 < end else 0)
        out_left = out_right = recalled_left = recalled_right = splat(0.0)
        for row in range(op.key_head_dim):
            key_element = splat(key[row])
            query_element = splat(query[row])
            next_key_element = splat(next_key[row])
            left = fma(load(strip, row * STRIP_WIDTH), decay, key_element * update_left)
            right = fma(load(strip, row * STRIP_WIDTH + LANES), decay, key_element * update_right)
            store(strip, row * STRIP_WIDTH, left)
            store(strip, row * STRIP_WIDTH + LANES, right)
            out_left = fma(query_element, left, out_left)
            out_right = fma(query_element, right, out_right)
            recalled_left = fma(next_key_element, left, recalled_left)
            recalled_right = fma(next_key_element, right, recalled_right)

        out = advance(op.out, token * op.out_stride + out_column)
        masked_store(out, 0, width, out_left * splat(factors[_QUERY_SCALE]))
        masked_store(out, LANES, width, out_right * splat(factors[_QUERY_SCALE]))


@kernel
def _run_strip(
    op: DeltaRule, head: int, column: int, start: int, end: int, factors: FloatPtr, scratch: FloatPtr
) -> None:
    """Updates a strip where it lies or, if it is narrow or crosses a block's edge, in `scratch`."""
    width = min(STRIP_WIDTH, op.value_head_dim - column)
    strip_floats = op.key_head_dim * STRIP_WIDTH
    index = (head * op.value_head_dim + column) * op.key_head_dim
    stored, room = _locate(op, start, index)
    if width == STRIP_WIDTH and room >= strip_floats:
        if op.kv_lens[start] == 1:
            _fill_zeros(stored, strip_floats)
        _update_strip(op, head, column, start, end, factors, stored)
        return
    _fill_zeros(scratch, strip_floats)
    for row in range(op.key_head_dim):
        _read_state(op, start, index + row * width, width, advance(scratch, row * STRIP_WIDTH))
    _update_strip(op, head, column, start, end, factors, scratch)
    for row in range(op.key_head_dim):
        _write_state(op, start, index + row * width, width, advance(scratch, row * STRIP_WIDTH))


@kernel
def _apply_gated_norm(op: DeltaRule, head: int, token: int) -> None:
    size = op.value_head_dim
    out = advance(op.out, token * op.out_stride + head * size)
    z = advance(op.z, token * op.z_stride + head * size)
    inverse_rms = splat(1 / math.sqrt(_sum_of_squares(out, size) / size + op.norm_eps[0]))
    for index in range(0, size, LANES):
        normalized = masked_load(out, index, size) * inverse_rms * masked_load(op.norm_weight, index, size)
        masked_store(out, index, size, normalized * silu(masked_load(z, index, size)))


@standalone
def run_delta_rule(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `DeltaRule`."""
    op = _read_delta_rule(operands)
    head, first_token, end_token = _split_task(op, task)
    factors = advance(scratch, op.key_head_dim * STRIP_WIDTH)
    for start in range(first_token, end_token):
        if not _starts_sequence(op, start):
            continue
        end = _sequence_end(op, start)
        for token in range(start, end):
            _compute_factors(op, head, token, advance(factors, token * _NUM_FACTORS))
        for column in range(0, op.value_head_dim, STRIP_WIDTH):
            _run_strip(op, head, column, start, end, factors, scratch)
        for token in range(start, end):
            _apply_gated_norm(op, head, token)
