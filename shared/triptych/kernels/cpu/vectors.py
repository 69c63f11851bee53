"""A SIMD vector of LANES floats as a Numba type, with its operations in LLVM's portable instructions."""

import operator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from triptych.kernels.cpu.jit import F32, I8, I32, I64, FloatPtr, advance, emit_call, inlined, llvm_intrinsic
from triptych.kernels.cpu.target import LANES

F32_VECTOR = ir.VectorType(F32, LANES)
F16_VECTOR = ir.VectorType(ir.HalfType(), LANES)
I32_VECTOR = ir.VectorType(I32, LANES)
I16_PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)
"""A vector with two 16-bit integers in each lane."""
PMADDWD = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
"""The instruction that multiplies two I16_PAIRS, and adds each lane's two products."""
ROUNDING_MAGIC = 1.5 * 2**23
"""Adding this rounds a float to an integer, which is then in its lowest bits, in two's complement."""
EXPONENT_MAGIC = ROUNDING_MAGIC + 127
"""Adding this rounds a float to an integer n, and leaves the exponent of 2 ** n in its lowest bits."""
VECTOR_BYTES = 4 * LANES
_BFLOAT16_NAN = 0x7FC0
_LOG2_LANES = LANES.bit_length() - 1


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for a `Vector`, which is held as an F32_VECTOR."""

    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


register_model(VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, F32_VECTOR))
Vector = Annotated[Any, VectorType()]


def i32_constant(value: int) -> Any:
    """Returns an LLVM constant with `value` in every int32 lane."""
    return I32_VECTOR([value] * LANES)


def f32_constant(value: float) -> Any:
    """Returns an LLVM constant with `value` in every float32 lane."""
    return F32_VECTOR([value] * LANES)


def emit_splat(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    in_first_lane = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, i32_constant(0))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", F32_VECTOR, a, b, c)


def emit_load(builder: Any, pointer: Any, vector_type: Any = F32_VECTOR) -> Any:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=4)


def emit_loads(builder: Any, start: Any, vector_type: Any, count: int, stride_bytes: int) -> list[Any]:
    """Emits loads of `count` vectors that lie `stride_bytes` apart, from the byte pointer `start`."""
    pointers = [builder.gep(start, [I64(index * stride_bytes)]) for index in range(count)]
    return [emit_load(builder, pointer, vector_type) for pointer in pointers]


def emit_load_bytes(builder: Any, pointer: Any) -> Any:
    """Emits an unaligned load of LANES bytes."""
    return builder.load(builder.bitcast(pointer, ir.VectorType(I8, LANES).as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, F32_VECTOR.as_pointer()), align=4)


def emit_round_to_bfloat16(builder: Any, vector: Any) -> Any:
    """Emits the nearest bfloat16 of each lane, with ties to even, as 16-bit integers."""
    bits = builder.bitcast(vector, I32_VECTOR)
    is_odd = builder.and_(builder.lshr(bits, i32_constant(16)), i32_constant(1))
    rounded = builder.add(bits, builder.add(is_odd, i32_constant(0x7FFF)))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    codes = builder.select(is_nan, i32_constant(_BFLOAT16_NAN), builder.lshr(rounded, i32_constant(16)))
    return builder.trunc(codes, ir.VectorType(ir.IntType(16), LANES))


def _emit_mask(builder: Any, count: Any) -> Any:
    """Emits a mask that is true in the first `count` lanes."""
    lane_indices = I32_VECTOR(list(range(LANES)))
    return builder.icmp_signed("<", lane_indices, emit_splat(builder, builder.trunc(count, I32)))


@llvm_intrinsic
def splat(builder: Any, scalar: float) -> Vector:
    """Returns a vector with `scalar` in every lane."""
    return emit_splat(builder, scalar)


@llvm_intrinsic
def fma(builder: Any, a: Vector, b: Vector, c: Vector) -> Vector:
    """Returns a * b + c, with a single rounding if the CPU has the instruction."""
    return emit_fma(builder, a, b, c)


@llvm_intrinsic
def load(builder: Any, pointer: FloatPtr, index: int) -> Vector:
    """Returns pointer[index : index + LANES]."""
    return emit_load(builder, builder.gep(pointer, [index]))


@llvm_intrinsic
def store(builder: Any, pointer: FloatPtr, index: int, vector: Vector) -> None:
    """Writes `vector` to pointer[index : index + LANES]."""
    emit_store(builder, builder.gep(pointer, [index]), vector)


@llvm_intrinsic
def _load_first(builder: Any, pointer: FloatPtr, count: int) -> Vector:
    name = f"llvm.masked.load.v{LANES}f32.p0"
    alignment = I32(4)
    mask = _emit_mask(builder, count)
    return emit_call(builder, name, F32_VECTOR, pointer, alignment, mask, f32_constant(0.0))


@llvm_intrinsic
def _store_first(builder: Any, pointer: FloatPtr, count: int, vector: Vector) -> None:
    name = f"llvm.masked.store.v{LANES}f32.p0"
    alignment = I32(4)
    mask = _emit_mask(builder, count)
    emit_call(builder, name, ir.VoidType(), vector, pointer, alignment, mask)


@inlined
def masked_load(pointer: FloatPtr, index: int, end: int) -> Vector:
    """Loads a vector from pointer[index:end]. Lanes at or past `end` are not read, and are zero."""
    if index + LANES <= end:
        return load(pointer, index)
    return _load_first(advance(pointer, index), end - index)


@inlined
def masked_store(pointer: FloatPtr, index: int, end: int, vector: Vector) -> None:
    """Stores a vector to pointer[index:end]. Lanes at or past `end` are not written."""
    if index + LANES <= end:
        store(pointer, index, vector)
    else:
        _store_first(advance(pointer, index), end - index, vector)


@inlined
def copy_scaled(source: FloatPtr, target: FloatPtr, count: int, scale: float) -> None:
    """Writes source[:count] * scale to target[:count]."""
    for index in range(0, count, LANES):
        masked_store(target, index, count, masked_load(source, index, count) * splat(scale))


@llvm_intrinsic
def keep_first(builder: Any, vector: Vector, count: int, fill: float) -> Vector:
    """Returns `vector` with all but its first `count` lanes set to `fill`."""
    return builder.select(_emit_mask(builder, count), vector, emit_splat(builder, fill))


@llvm_intrinsic
def maximum(builder: Any, a: Vector, b: Vector) -> Vector:
    """Returns the larger value in each lane. A NaN in `b` propagates."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@llvm_intrinsic
def minimum(builder: Any, a: Vector, b: Vector) -> Vector:
    """Returns the smaller value in each lane. A NaN in `b` propagates."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@llvm_intrinsic
def power_of_two(builder: Any, vector: Vector) -> Vector:
    """Returns 2 ** (e - 127), where e is the integer in the lowest 8 bits of each lane."""
    bits = builder.bitcast(vector, I32_VECTOR)
    return builder.bitcast(builder.shl(bits, i32_constant(23)), F32_VECTOR)


@llvm_intrinsic
def first_lane(builder: Any, vector: Vector) -> float:
    return builder.extract_element(vector, I64(0))  # type: ignore[no-any-return]


@llvm_intrinsic
def _swap_pairs(builder: Any, vector: Vector) -> Vector:
    """Swaps each even lane with the odd lane after it."""
    return builder.shuffle_vector(vector, vector, I32_VECTOR([lane ^ 1 for lane in range(LANES)]))


@llvm_intrinsic
def _interleave_halves(builder: Any, vector: Vector) -> Vector:
    """Interleaves a vector's two halves, so that log2(LANES) rounds of pairing combine every lane once."""
    order = [(lane >> 1) | (lane & 1) * (LANES >> 1) for lane in range(LANES)]
    return builder.shuffle_vector(vector, vector, I32_VECTOR(order))


@inlined
def reduce_sum(vector: Vector) -> Vector:
    """Returns the sum of all lanes, in every lane."""
    for _ in range(_LOG2_LANES):
        vector = _interleave_halves(vector + _swap_pairs(vector))
    return vector


@inlined
def reduce_max(vector: Vector) -> Vector:
    """Returns the maximum of all lanes, in every lane."""
    for _ in range(_LOG2_LANES):
        vector = _interleave_halves(maximum(vector, _swap_pairs(vector)))
    return vector


def _overload_operator(python_operator: Any, instruction: str) -> None:
    """Makes a binary Python operator on two vectors compile to the named LLVM instruction."""

    @llvm_intrinsic
    def apply(builder: Any, a: Vector, b: Vector) -> Vector:
        return getattr(builder, instruction)(a, b)

    def select_implementation(a: Any, b: Any) -> Any:
        if isinstance(a, VectorType) and a == b:
            return lambda a, b: apply(a, b)
        return None

    overload(python_operator, strict=False, jit_options={"forceinline": True})(select_implementation)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")
