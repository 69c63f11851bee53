"""The exponential and the activation functions on SIMD vectors, accurate to float32's precision."""

import math

from triptych.kernels.cpu.jit import inlined
from triptych.kernels.cpu.vectors import EXPONENT_MAGIC, Vector, fma, maximum, minimum, power_of_two, splat

_EXP_LIMIT = 60.0
"""The bound on exp's argument. Results beyond it vanish in the kernels' sums, and denormals are slow."""
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = math.log2(math.e)
_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_QUICK_GELU_SLOPE = 1.702


@inlined
def exp(x: Vector) -> Vector:
    """Returns e ** x as 2 ** n * e ** remainder. `x` is clamped, so the result is never exactly zero."""
    x = minimum(splat(_EXP_LIMIT), maximum(splat(-_EXP_LIMIT), x))
    biased_n = fma(x, splat(_LOG2_E), splat(EXPONENT_MAGIC))
    n = biased_n - splat(EXPONENT_MAGIC)
    remainder = fma(n, splat(-_LN2_HIGH), x)
    remainder = fma(n, splat(-_LN2_LOW), remainder)
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, remainder, splat(coefficient))
    return series * power_of_two(biased_n)


@inlined
def sigmoid(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@inlined
def tanh(x: Vector) -> Vector:
    """Returns tanh with an absolute error near 1e-7, so it is not for use where small results matter."""
    return splat(2.0) * sigmoid(x + x) - splat(1.0)


@inlined
def silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - x))


@inlined
def quick_gelu(x: Vector) -> Vector:
    return silu(x * splat(_QUICK_GELU_SLOPE)) / splat(_QUICK_GELU_SLOPE)


@inlined
def gelu_tanh(x: Vector) -> Vector:
    slope = fma(x * x, splat(-0.044715 * _TANH_SCALE), splat(-_TANH_SCALE))
    return x / (splat(1.0) + exp(x * slope))


@inlined
def gelu(x: Vector) -> Vector:
    """Returns the exact GELU, with erf from formula 7.1.26 of Abramowitz and Stegun (good to 1e-7)."""
    magnitude = maximum(splat(0.0) - x, x)
    t = splat(1.0) / fma(magnitude, splat(0.3275911 / 2**0.5), splat(1.0))
    series = splat(1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, splat(coefficient))
    normal_tail = splat(0.5) * series * t * exp(splat(-0.5) * x * x)
    return maximum(splat(0.0), x) - magnitude * normal_tail
