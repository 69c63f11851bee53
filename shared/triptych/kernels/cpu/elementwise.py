"""The operations that treat each element by itself. A task is TOKENS_PER_TASK tokens."""

from typing import NamedTuple

from triptych.kernels.cpu.activations import gelu_tanh, sigmoid, tanh
from triptych.kernels.cpu.jit import FloatPtr, IntPtr, advance, inlined, kernel, operands_reader
from triptych.kernels.cpu.per_token import token_range
from triptych.kernels.cpu.target import LANES
from triptych.kernels.cpu.vectors import Vector, masked_load, masked_store, maximum, minimum, splat

# The functions, which `Kernels` describes under the same names.
ADD = 0
MULTIPLY = 1
SIGMOID_GATE = 2
GELU_TANH_GATE = 3
SCALE = 4
CLAMP = 5
SOFT_CAP = 6


class Elementwise(NamedTuple):
    """The operands of out = function(x, y, constants), over [num_tokens, width]. Strides count floats."""

    function: int
    x: FloatPtr
    x_stride: int
    y: FloatPtr
    y_stride: int
    first_constant: FloatPtr
    second_constant: FloatPtr
    num_tokens: int
    width: int
    out: FloatPtr
    out_stride: int


_read_elementwise = operands_reader(Elementwise)


@inlined
def _apply(function: int, x: Vector, y: Vector, first_constant: Vector, second_constant: Vector) -> Vector:
    if function == ADD:
        return x + y
    if function == MULTIPLY:
        return x * y
    if function == SIGMOID_GATE:
        return x * sigmoid(y)
    if function == GELU_TANH_GATE:
        return x * gelu_tanh(y)
    if function == SCALE:
        return x * first_constant
    if function == CLAMP:
        return minimum(second_constant, maximum(first_constant, x))
    return tanh(x / first_constant) * first_constant


@kernel
def run_elementwise(operands: IntPtr, task: int) -> None:
    """Computes one task of an `Elementwise`."""
    op = _read_elementwise(operands)
    first_constant = splat(op.first_constant[0])
    second_constant = splat(op.second_constant[0])
    start, end = token_range(task, op.num_tokens)
    for token in range(start, end):
        x_row = advance(op.x, token * op.x_stride)
        y_row = advance(op.y, token * op.y_stride)
        out_row = advance(op.out, token * op.out_stride)
        for index in range(0, op.width, LANES):
            x = masked_load(x_row, index, op.width)
            y = masked_load(y_row, index, op.width)
            masked_store(out_row, index, op.width, _apply(op.function, x, y, first_constant, second_constant))
