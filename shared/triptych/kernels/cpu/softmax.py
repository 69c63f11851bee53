"""Online softmax in base 2, which takes one query's scores a chunk at a time.

A query's *state* is STATE_FLOATS floats, and its *sums* are its weighted values so far.
"""

from typing import Any

from triptych.kernels.cpu.jit import I64, FloatPtr, advance, emit_call, inlined, kernel, llvm_intrinsic
from triptych.kernels.cpu.kv_cache import PAIRED_ROWS
from triptych.kernels.cpu.target import LANES
from triptych.kernels.cpu.vectors import (
    EXPONENT_MAGIC,
    F32_VECTOR,
    I32_VECTOR,
    ROUNDING_MAGIC,
    Vector,
    emit_fma,
    emit_load,
    emit_store,
    f32_constant,
    first_lane,
    i32_constant,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)

# The vectors of a state.
_DENOMINATOR = 0
"""Each lane's sum of weights."""
_SHIFT = LANES
"""What was subtracted from the scores that are in the denominator and in the sums."""
_MAX_SCORE = 2 * LANES
STATE_FLOATS = 3 * LANES

STEP = 4 * LANES
"""The number of scores that are exponentiated at once."""
MAX_INTEGER_WEIGHT = 32000.0
"""The int16 of a weight of 1, with room for the error of `_rough_exp2`."""
_MAX_SHIFT_BELOW_MAX = 16.0
_LOWEST = -3e38
_MIN_EXPONENT = -86.0
"""Smaller weights vanish in the sums, and their products could be denormal, which is slow."""
_EXP2_SERIES = (
    1.535336188e-4,
    1.339887440e-3,
    9.618437357e-3,
    5.550332471e-2,
    2.402264791e-1,
    6.931472029e-1,
)
"""The minimax polynomial of 2 ** x from -0.5 to 0.5, without its constant 1. Its error is 2e-9."""
_ROUGH_EXP2_SERIES = (5.500893e-2, 2.4221097e-1, 6.9328293e-1)
"""The same with an error of 1e-4."""


def _emit_powers(
    builder: Any, series: tuple[float, ...], fractions: list[Any], biased: list[Any]
) -> list[Any]:
    """Emits 2 ** (fraction + n) for several vectors, where `biased` holds n + EXPONENT_MAGIC.

    The vectors take turns, since a core's scheduler cannot overlap such long chains by itself.
    """
    results = [f32_constant(series[0])] * len(fractions)
    for coefficient in (*series[1:], 1.0):
        pairs = zip(results, fractions, strict=True)
        results = [
            emit_fma(builder, result, fraction, f32_constant(coefficient)) for result, fraction in pairs
        ]
    powers = [builder.shl(builder.bitcast(each, I32_VECTOR), i32_constant(23)) for each in biased]
    pairs = zip(results, powers, strict=True)
    return [builder.fmul(result, builder.bitcast(power, F32_VECTOR)) for result, power in pairs]


def _emit_rint(builder: Any, x: Any) -> Any:
    return emit_call(builder, f"llvm.rint.v{LANES}f32", F32_VECTOR, x)


def _emit_exp2(builder: Any, vectors: list[Any], shift: Any) -> list[Any]:
    """Emits 2 ** (x - shift), or 0 if that is tiny. The integer `shift` changes only the exponent."""
    wholes = [_emit_rint(builder, x) for x in vectors]
    fractions = [builder.fsub(x, whole) for x, whole in zip(vectors, wholes, strict=True)]
    biased = [builder.fadd(builder.fsub(whole, shift), f32_constant(EXPONENT_MAGIC)) for whole in wholes]
    results = _emit_powers(builder, _EXP2_SERIES, fractions, biased)
    are_tiny = [
        builder.fcmp_ordered("<", each, f32_constant(EXPONENT_MAGIC + _MIN_EXPONENT)) for each in biased
    ]
    pairs = zip(are_tiny, results, strict=True)
    return [builder.select(is_tiny, f32_constant(0.0), result) for is_tiny, result in pairs]


def _emit_rough_exp2(builder: Any, vectors: list[Any]) -> list[Any]:
    """Emits about 2 ** x, and never less than 2 ** _MIN_EXPONENT."""
    lowest = f32_constant(_MIN_EXPONENT)
    vectors = [builder.select(builder.fcmp_ordered(">", lowest, x), lowest, x) for x in vectors]
    biased = [builder.fadd(x, f32_constant(EXPONENT_MAGIC)) for x in vectors]
    wholes = [builder.fsub(each, f32_constant(EXPONENT_MAGIC)) for each in biased]
    fractions = [builder.fsub(x, whole) for x, whole in zip(vectors, wholes, strict=True)]
    return _emit_powers(builder, _ROUGH_EXP2_SERIES, fractions, biased)


def _emit_pairs(builder: Any, low: Any, low_factor: Any, high: Any, high_factor: Any) -> Any:
    low, high = (
        builder.bitcast(emit_fma(builder, x, factor, f32_constant(ROUNDING_MAGIC)), I32_VECTOR)
        for x, factor in ((low, low_factor), (high, high_factor))
    )
    pairs = builder.or_(builder.and_(low, i32_constant(0xFFFF)), builder.shl(high, i32_constant(16)))
    return builder.bitcast(pairs, F32_VECTOR)


def _emit_step_loads(builder: Any, pointer: Any) -> list[Any]:
    return [emit_load(builder, builder.gep(pointer, [I64(index)])) for index in range(0, STEP, LANES)]


def _emit_sum(builder: Any, total: Any, weights: list[Any]) -> Any:
    """Emits `total` plus the weights, by pairs. No pair spans two blocks, so a step may start at any."""
    for low, high in zip(weights[::2], weights[1::2], strict=True):
        total = builder.fadd(total, builder.fadd(low, high))
    return total


@llvm_intrinsic
def _rint(builder: Any, x: Vector) -> Vector:
    return _emit_rint(builder, x)


@llvm_intrinsic
def _exp2(builder: Any, x: Vector, shift: Vector) -> Vector:
    return _emit_exp2(builder, [x], shift)[0]


@llvm_intrinsic
def _rough_exp2(builder: Any, x: Vector) -> Vector:
    return _emit_rough_exp2(builder, [x])[0]


@llvm_intrinsic
def pair_int16(builder: Any, low: Vector, high: Vector, factor: Vector) -> Vector:
    """Rounds two vectors times `factor` to int16s, and returns them in the low and high half of each lane."""
    return _emit_pairs(builder, low, factor, high, factor)


@llvm_intrinsic
def _float_step(builder: Any, scores: FloatPtr, shift: Vector, total: Vector) -> Vector:
    """Replaces STEP scores with their weights, and returns `total` plus those."""
    weights = _emit_exp2(builder, _emit_step_loads(builder, scores), shift)
    for index, vector in enumerate(weights):
        emit_store(builder, builder.gep(scores, [I64(index * LANES)]), vector)
    return _emit_sum(builder, total, weights)


@llvm_intrinsic
def _integer_step(
    builder: Any,
    scores: FloatPtr,
    scale: Vector,
    offset: Vector,
    value_scales: FloatPtr,
    out: FloatPtr,
    total: Vector,
) -> Vector:
    """Writes STEP weights times their values' scales to `out` as pairs. Returns `total` plus the weights."""
    exponents = [emit_fma(builder, each, scale, offset) for each in _emit_step_loads(builder, scores)]
    weights = _emit_rough_exp2(builder, exponents)
    factors = _emit_step_loads(builder, value_scales)
    for low in range(0, len(weights), 2):
        pairs = _emit_pairs(builder, weights[low], factors[low], weights[low + 1], factors[low + 1])
        emit_store(builder, builder.gep(out, [I64(low // 2 * LANES)]), pairs)
    return _emit_sum(builder, total, weights)


@inlined
def reset_state(state: FloatPtr) -> None:
    store(state, _DENOMINATOR, splat(0.0))
    store(state, _SHIFT, splat(_LOWEST))
    store(state, _MAX_SCORE, splat(_LOWEST))


@inlined
def denominator(state: FloatPtr) -> float:
    return first_lane(reduce_sum(load(state, _DENOMINATOR)))  # type: ignore[no-any-return]


@inlined
def _rescale(sums: FloatPtr, size: int, factor: Vector) -> None:
    for index in range(0, size, LANES):
        store(sums, index, load(sums, index) * factor)


@kernel
def float_weights(scores: FloatPtr, length: int, state: FloatPtr, sums: FloatPtr, size: int) -> None:
    """Replaces a chunk's scores with their weights, and brings the state and sums[:size] to the same shift.

    The shift is an integer, so rescaling is exact, and the result does not depend on where chunks are cut.
    A score of minus infinity has a weight of exactly zero. `length` is a multiple of STEP.
    """
    old_shift = load(state, _SHIFT)
    max_score = old_shift
    for index in range(0, length, PAIRED_ROWS):
        max_score = maximum(maximum(load(scores, index), load(scores, index + LANES)), max_score)
    shift = _rint(reduce_max(max_score))
    factor = _exp2(old_shift, shift)
    _rescale(sums, size, factor)

    total = load(state, _DENOMINATOR) * factor
    for index in range(0, length, STEP):
        total = _float_step(advance(scores, index), shift, total)
    store(state, _DENOMINATOR, total)
    store(state, _SHIFT, shift)


@kernel
def integer_weights(
    scores: FloatPtr,
    length: int,
    state: FloatPtr,
    sums: FloatPtr,
    size: int,
    query_scale: float,
    key_scales: FloatPtr,
    value_scales: FloatPtr,
    sums_factor: float,
) -> None:
    """Like `float_weights`, for unscaled scores. It leaves weights * value_scales as pairs of int16s.

    `value_scales` are at most MAX_INTEGER_WEIGHT, and the sums are also multiplied by `sums_factor`.
    """
    max_score = splat(_LOWEST)
    for index in range(0, length, PAIRED_ROWS):
        low = load(scores, index) * load(key_scales, index)
        high = load(scores, index + LANES) * load(key_scales, index + LANES)
        store(scores, index, low)
        store(scores, index + LANES, high)
        max_score = maximum(maximum(low, high), max_score)
    scale = splat(query_scale)
    chunk_max = reduce_max(max_score) * scale
    max_score = maximum(load(state, _MAX_SCORE), chunk_max)
    # Each chunk has its own shift, so that one large score does not round all other chunks' weights to zero.
    shift = maximum(max_score - splat(_MAX_SHIFT_BELOW_MAX), chunk_max)
    offset = splat(0.0) - shift
    factor = _rough_exp2(load(state, _SHIFT) - shift)
    _rescale(sums, size, factor * splat(sums_factor))

    total = load(state, _DENOMINATOR) * factor
    for index in range(0, length, STEP):
        pairs = advance(scores, index // 2)
        total = _integer_step(
            advance(scores, index), scale, offset, advance(value_scales, index), pairs, total
        )
    store(state, _DENOMINATOR, total)
    store(state, _SHIFT, shift)
    store(state, _MAX_SCORE, max_score)
