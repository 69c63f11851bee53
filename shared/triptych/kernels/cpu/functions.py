"""The exponential and the activations, on vectors, to float32's precision."""

import math

from triptych.kernels.cpu.jit import inlined
from triptych.kernels.cpu.vectors import Vector, fma, maximum, minimum, power_of_two, splat

# Beyond this the result is lost in any sum that we form, and stopping here keeps slow denormals out.
_EXP_LIMIT = 60.0
# Adding 1.5 * 2**23 rounds to a whole number, which then sits in the lowest bits; 127 is the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = math.log2(math.e)
_TANH_SCALE = 2 * math.sqrt(2 / math.pi)


@inlined
def exp(x: Vector) -> Vector:
    x = minimum(splat(_EXP_LIMIT), maximum(splat(-_EXP_LIMIT), x))
    rounded = fma(x, splat(_LOG2_E), splat(_ROUNDER))
    whole = rounded - splat(_ROUNDER)
    rest = fma(whole, splat(-_LN2_LOW), fma(whole, splat(-_LN2_HIGH), x))
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return series * power_of_two(rounded)


@inlined
def silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - x))


@inlined
def gelu_tanh(x: Vector) -> Vector:
    slope = fma(x * x, splat(-0.044715 * _TANH_SCALE), splat(-_TANH_SCALE))
    return x / (splat(1.0) + exp(x * slope))


@inlined
def gelu(x: Vector) -> Vector:
    """The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    size = maximum(splat(0.0) - x, x)
    t = splat(1.0) / fma(size, splat(0.3275911 / 2**0.5), splat(1.0))
    series = splat(1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, splat(coefficient))
    tail = splat(0.5) * series * t * exp(splat(-0.5) * x * x)
    return maximum(splat(0.0), x) - size * tail
