"""A vector of LANES floats as a Numba type, spelled in LLVM's portable instructions."""

import operator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from triptych.kernels.cpu.jit import I32, I64, Floats, at, call, inlined, native
from triptych.kernels.cpu.target import LANES

VECTOR, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))
Vector = Annotated[Any, VectorType()]


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, WORDS([0] * LANES))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def emit_load(builder: Any, pointer: Any, kind: Any = VECTOR) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))


@native
def splat(builder: Any, scalar: float) -> Vector:
    return emit_splat(builder, scalar)


@native
def fma(builder: Any, a: Vector, b: Vector, c: Vector) -> Vector:
    return emit_fma(builder, a, b, c)


@native
def load(builder: Any, pointer: Floats, index: int) -> Vector:
    return emit_load(builder, builder.gep(pointer, [index]))


@native
def store(builder: Any, pointer: Floats, index: int, vector: Vector) -> None:
    emit_store(builder, builder.gep(pointer, [index]), vector)


@native
def _load_first(builder: Any, pointer: Floats, count: int) -> Vector:
    operands = pointer, I32(4), _first_lanes(builder, count), VECTOR([0.0] * LANES)
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, *operands)


@native
def _store_first(builder: Any, pointer: Floats, count: int, vector: Vector) -> None:
    operands = vector, pointer, I32(4), _first_lanes(builder, count)
    call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)


@inlined
def load_within(pointer: Floats, index: int, end: int) -> Vector:
    """Lanes at or past `end` are not read, and come back as zeros."""
    if index + LANES <= end:
        return load(pointer, index)
    return _load_first(at(pointer, index), end - index)


@inlined
def store_within(pointer: Floats, index: int, end: int, vector: Vector) -> None:
    if index + LANES <= end:
        store(pointer, index, vector)
    else:
        _store_first(at(pointer, index), end - index, vector)


@native
def keep_first(builder: Any, vector: Vector, count: int, others: float) -> Vector:
    return builder.select(_first_lanes(builder, count), vector, emit_splat(builder, others))


@native
def zero_first(builder: Any, vector: Vector, count: int) -> Vector:
    return builder.select(_first_lanes(builder, count), VECTOR([0.0] * LANES), vector)


@native
def maximum(builder: Any, a: Vector, b: Vector) -> Vector:
    """A NaN in `b` comes through, as it does in `minimum`."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@native
def minimum(builder: Any, a: Vector, b: Vector) -> Vector:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@native
def power_of_two(builder: Any, vector: Vector) -> Vector:
    """Moves each lane's lowest bits, a biased exponent, into the exponent's place."""
    return builder.bitcast(builder.shl(builder.bitcast(vector, WORDS), WORDS([23] * LANES)), VECTOR)


@native
def _swap_lanes(builder: Any, vector: Vector) -> Vector:
    """Rotates the bits of each lane's index, so that log2(LANES) pairings meet every lane once."""
    order = [(lane >> 1) | (lane & 1) * (LANES >> 1) for lane in range(LANES)]
    return builder.shuffle_vector(vector, vector, WORDS(order))


@native
def _neighbours(builder: Any, vector: Vector) -> Vector:
    return builder.shuffle_vector(vector, vector, WORDS([lane ^ 1 for lane in range(LANES)]))


@native
def first_lane(builder: Any, vector: Vector) -> float:
    return builder.extract_element(vector, I64(0))  # type: ignore[no-any-return]


_HALVINGS = LANES.bit_length() - 1


@inlined
def sum_lanes(vector: Vector) -> Vector:
    """Every lane becomes the sum of all."""
    for _ in range(_HALVINGS):
        vector = _swap_lanes(vector + _neighbours(vector))
    return vector


@inlined
def max_lanes(vector: Vector) -> Vector:
    for _ in range(_HALVINGS):
        vector = _swap_lanes(maximum(vector, _neighbours(vector)))
    return vector


def _define_operator(symbol: Any, instruction: str) -> None:
    @native
    def apply(builder: Any, a: Vector, b: Vector) -> Vector:
        return getattr(builder, instruction)(a, b)

    def choose(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if isinstance(a, VectorType) and a == b else None

    overload(symbol, strict=False, jit_options={"forceinline": True})(choose)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
