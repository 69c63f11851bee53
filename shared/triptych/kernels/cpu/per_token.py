"""The operations that treat each token by itself: norms, index_select and rotary embedding.

A task is TOKENS_PER_TASK tokens. Strides count floats.
"""

import math
from typing import NamedTuple

from triptych.kernels.cpu.jit import FloatPtr, IntPtr, advance, inlined, kernel, operands_reader
from triptych.kernels.cpu.target import LANES
from triptych.kernels.cpu.vectors import (
    copy_scaled,
    first_lane,
    fma,
    keep_first,
    masked_load,
    masked_store,
    reduce_sum,
    splat,
)

TOKENS_PER_TASK = 16


class Normalization(NamedTuple):
    """The operands of a norm over each head of x[num_tokens, num_heads * head_size]."""

    x: FloatPtr
    x_stride: int
    num_tokens: int
    num_heads: int
    head_size: int
    weight: FloatPtr
    bias: FloatPtr
    is_layer_norm: int
    """1 to subtract the mean and add `bias`, and 0 for RMSNorm."""
    eps: FloatPtr
    """A pointer to epsilon, since operands can only be integers and pointers."""
    add: int
    out: FloatPtr
    out_stride: int


class IndexSelect(NamedTuple):
    """The operands of out[num_tokens, width] = x[indices]."""

    x: FloatPtr
    x_stride: int
    indices: IntPtr
    num_tokens: int
    width: int
    out: FloatPtr
    out_stride: int


class RotaryEmbedding(NamedTuple):
    """The operands of an in-place rotary embedding of each head of x[num_tokens, width]."""

    x: FloatPtr
    x_stride: int
    num_tokens: int
    width: int
    positions: IntPtr
    cos_sin_cache: FloatPtr
    head_size: int
    rotary_dim: int
    is_neox_style: int


_read_normalization = operands_reader(Normalization)
_read_index_select = operands_reader(IndexSelect)
_read_rotary_embedding = operands_reader(RotaryEmbedding)


@inlined
def token_range(task: int, num_tokens: int) -> tuple[int, int]:
    """Returns a task's first token and the token after its last."""
    return task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, num_tokens)


@kernel
def run_normalization(operands: IntPtr, task: int) -> None:
    """Computes one task of a `Normalization`."""
    op = _read_normalization(operands)
    size = op.head_size
    start, end = token_range(task, op.num_tokens)
    for token_and_head in range(start * op.num_heads, end * op.num_heads):
        token, head = divmod(token_and_head, op.num_heads)
        x = advance(op.x, token * op.x_stride + head * size)
        out = advance(op.out, token * op.out_stride + head * size)

        mean = splat(0.0)
        if op.is_layer_norm:
            for index in range(0, size, LANES):
                mean = mean + masked_load(x, index, size)
            mean = reduce_sum(mean) / splat(size)

        squares = splat(0.0)
        for index in range(0, size, LANES):
            deviation = keep_first(masked_load(x, index, size) - mean, size - index, 0.0)
            squares = fma(deviation, deviation, squares)
        variance = first_lane(reduce_sum(squares)) / size
        inverse_std = splat(1 / math.sqrt(variance + op.eps[0]))

        for index in range(0, size, LANES):
            y = (masked_load(x, index, size) - mean) * inverse_std * masked_load(op.weight, index, size)
            if op.is_layer_norm:
                y = y + masked_load(op.bias, index, size)
            if op.add:
                y = y + masked_load(out, index, size)
            masked_store(out, index, size, y)


@kernel
def run_index_select(operands: IntPtr, task: int) -> None:
    """Computes one task of an `IndexSelect`."""
    op = _read_index_select(operands)
    start, end = token_range(task, op.num_tokens)
    for token in range(start, end):
        source = advance(op.x, op.indices[token] * op.x_stride)
        target = advance(op.out, token * op.out_stride)
        copy_scaled(source, target, op.width, scale=1.0)


@inlined
def _rotate_halves(head: FloatPtr, cosines: FloatPtr, sines: FloatPtr, num_pairs: int) -> None:
    second_half = advance(head, num_pairs)
    for index in range(0, num_pairs, LANES):
        cos = masked_load(cosines, index, num_pairs)
        sin = masked_load(sines, index, num_pairs)
        x1 = masked_load(head, index, num_pairs)
        x2 = masked_load(second_half, index, num_pairs)
        masked_store(head, index, num_pairs, x1 * cos - x2 * sin)
        masked_store(second_half, index, num_pairs, x2 * cos + x1 * sin)


@inlined
def _rotate_adjacent_pairs(head: FloatPtr, cosines: FloatPtr, sines: FloatPtr, num_pairs: int) -> None:
    for pair in range(num_pairs):
        x1 = head[2 * pair]
        x2 = head[2 * pair + 1]
        head[2 * pair] = x1 * cosines[pair] - x2 * sines[pair]
        head[2 * pair + 1] = x2 * cosines[pair] + x1 * sines[pair]


@kernel
def run_rotary_embedding(operands: IntPtr, task: int) -> None:
    """Computes one task of a `RotaryEmbedding`."""
    op = _read_rotary_embedding(operands)
    num_pairs = op.rotary_dim // 2
    start, end = token_range(task, op.num_tokens)
    for token in range(start, end):
        cosines = advance(op.cos_sin_cache, op.positions[token] * op.rotary_dim)
        sines = advance(cosines, num_pairs)
        for column in range(0, op.width, op.head_size):
            head = advance(op.x, token * op.x_stride + column)
            if op.is_neox_style:
                _rotate_halves(head, cosines, sines, num_pairs)
            else:
                _rotate_adjacent_pairs(head, cosines, sines, num_pairs)
