"""LLVM IR for whole groups of values, held as one wide vector that LLVM splits into registers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from triptych.kernels.cpu.jit import F32, I32, emit_call
from triptych.kernels.cpu.vectors import ROUNDING_MAGIC
from triptych.kernels.integer_rounding import GROUP_SIZE, MIN_MAGNITUDE

GROUP = ir.VectorType(F32, GROUP_SIZE)


def constant_like(vector: Any, value: float) -> Any:
    """Returns a constant of a vector's type with `value` in every element."""
    return vector.type([value] * vector.type.count)


def emit_pick(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    """Emits the elements at `indices` of two vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(indices))


def emit_shuffle(builder: Any, vector: Any, indices: list[int]) -> Any:
    """Emits vector[indices]."""
    return emit_pick(builder, vector, vector, indices)


def emit_broadcast(builder: Any, scalar: Any, count: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(builder, single, [0] * count)


def emit_halves(builder: Any, vector: Any) -> tuple[Any, Any]:
    indices = list(range(vector.type.count))
    middle = len(indices) // 2
    return emit_shuffle(builder, vector, indices[:middle]), emit_shuffle(builder, vector, indices[middle:])


def emit_reduce(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Emits the combination of all elements, in an order that is the same on every CPU."""
    while vector.type.count > 1:
        vector = combine(*emit_halves(builder, vector))
    return builder.extract_element(vector, I32(0))


def emit_reduce_each(builder: Any, vectors: list[Any], combine: Callable[[Any, Any], Any]) -> Any:
    """Emits a vector of `emit_reduce` of each of a power of two of vectors, with the same bits."""
    count = len(vectors)
    while vectors[0].type.count > count:
        vectors = [combine(*emit_halves(builder, vector)) for vector in vectors]
    while len(vectors) > 1:
        # Each reduction has as many elements left as there are vectors.
        half = len(vectors) // 2
        low = [index for index in range(2 * count) if not index & half]
        high = [index + half for index in low]
        vectors = [
            combine(emit_pick(builder, first, second, low), emit_pick(builder, first, second, high))
            for first, second in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def emit_max(builder: Any, a: Any, b: Any) -> Any:
    """Emits the larger value of each element. A NaN in `b` propagates."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_min(builder: Any, a: Any, b: Any) -> Any:
    """Emits the smaller value of each element. A NaN in `b` propagates."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def emit_abs(builder: Any, vector: Any) -> Any:
    return emit_call(builder, f"llvm.fabs.v{vector.type.count}f32", vector.type, vector)


def emit_largest(builder: Any, magnitudes: Any) -> Any:
    """Emits the largest element, and at least MIN_MAGNITUDE. It is NaN if all the elements are."""
    largest = emit_reduce(builder, magnitudes, lambda a, b: emit_max(builder, a, b))
    return emit_max(builder, F32(MIN_MAGNITUDE), largest)


def emit_times(builder: Any, vector: Any, scalar: Any) -> Any:
    return builder.fmul(vector, emit_broadcast(builder, scalar, vector.type.count))


def emit_rotate(builder: Any, group: Any) -> Any:
    """Emits the orthonormal Hadamard transform of a group, as log2(GROUP_SIZE) rounds of butterflies."""
    indices = range(GROUP_SIZE)
    distance = 1
    while distance < GROUP_SIZE:
        partners = emit_shuffle(builder, group, [index ^ distance for index in indices])
        signs = GROUP([-1.0 if index & distance else 1.0 for index in indices])
        group = emit_call(builder, f"llvm.fmuladd.v{GROUP_SIZE}f32", GROUP, group, signs, partners)
        distance *= 2
    return builder.fmul(group, constant_like(group, GROUP_SIZE**-0.5))


def emit_round(builder: Any, vector: Any) -> tuple[Any, Any]:
    """Emits the nearest integers of small floats: as floats, and as the low bits of int32s."""
    magic = constant_like(vector, ROUNDING_MAGIC)
    shifted = builder.fadd(vector, magic)
    return builder.fsub(shifted, magic), builder.bitcast(shifted, ir.VectorType(I32, vector.type.count))


def emit_load_vector(builder: Any, pointer: Any, vector_type: Any) -> Any:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def emit_store_vector(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)
