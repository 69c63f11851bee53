"""Lossless compression of bfloat16 panels to 12 bits a weight.

A step of few tokens takes as long as reading the weights does. Nearly all of a matrix's exponents lie within
16 of each other, so once a base exponent is subtracted, the top four exponent bits of a value are zero.

A panel is compressed in *quads* of four consecutive SIMD vectors. The first three vectors carry the fourth
in their spare bits. The rare quad with an exponent outside the range is an *outlier*, and is stored as it is.

A compressed panel starts with one flag byte for each quad, which is 1 for an outlier. The flags are padded to
whole vectors, and the quads follow.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triptych.kernels.cpu.groups import constant_like, emit_broadcast, emit_reduce
from triptych.kernels.cpu.jit import (
    I32,
    I64,
    BytePtr,
    advance,
    ceil_div,
    emit_prefetch,
    inlined,
    llvm_intrinsic,
)
from triptych.kernels.cpu.target import CACHE_LINE_BYTES, IS_ZEN, NR
from triptych.kernels.cpu.vectors import (
    F32_VECTOR,
    I16_PAIRS,
    I32_VECTOR,
    VECTOR_BYTES,
    emit_loads,
    emit_splat,
    emit_store,
    i32_constant,
)

QUAD_BYTES = 4 * VECTOR_BYTES
"""The size of a quad before compression."""
_COMPRESSED_QUAD_BYTES = 3 * VECTOR_BYTES
QUAD_ROWS = QUAD_BYTES // (2 * NR)
"""The number of panel rows in a quad."""
_SPARE_BITS = 0x7800
"""The top four exponent bits of a bfloat16."""
_BIT_FIELDS = ((0, 0x000F, 11), (1, 0x00F0, 7), (2, 0x0700, 3), (2, 0x8000, -1))
"""Where the fourth vector's 12 bits go: (index of the vector that carries them, their mask, left shift)."""
_PREFETCH_DISTANCE_BYTES = 4096
# Zen reads a tenth faster when the prefetch says that the data will not be used again.
_PREFETCH_LOCALITY = 0 if IS_ZEN else 2

Bfloat16Bits = NDArray[np.uint16]


def choose_base_exponent(values: Bfloat16Bits) -> int:
    """Returns the lowest of the 16 consecutive exponents that cover the most values, as bfloat16 bits."""
    sample = values.reshape(-1)[:: values.size // 20_000 | 1]
    histogram = np.bincount(sample >> 7 & 0xFF, minlength=256)
    num_covered = np.convolve(histogram, np.ones(16, np.int64), "valid")
    return int(num_covered.argmax()) << 7


def _emit_store_quad(builder: Any, target: Any, vectors: list[Any]) -> None:
    for index, vector in enumerate(vectors):
        pointer = builder.gep(target, [I64(index * VECTOR_BYTES)])
        emit_store(builder, pointer, builder.bitcast(vector, F32_VECTOR))


def _mask_for_pairs(mask: int) -> Any:
    """Returns a constant that applies a 16-bit mask to both values in each 32-bit lane."""
    return i32_constant(mask << 16 | mask)


@llvm_intrinsic
def _copy_quad(builder: Any, source: BytePtr, target: BytePtr) -> None:
    vectors = emit_loads(builder, source, I32_VECTOR, count=4, stride_bytes=VECTOR_BYTES)
    _emit_store_quad(builder, target, vectors)


@llvm_intrinsic
def compress_quad(builder: Any, source: BytePtr, target: BytePtr, base_exponent: int) -> int:
    """Writes a quad to `target`, and returns its size there in bytes, which is QUAD_BYTES for an outlier."""
    original = emit_loads(builder, source, I16_PAIRS, count=4, stride_bytes=VECTOR_BYTES)
    bases = emit_broadcast(builder, builder.trunc(base_exponent, I16_PAIRS.element), I16_PAIRS.count)
    *carriers, fourth = [builder.sub(vector, bases) for vector in original]
    used_bits = emit_reduce(builder, functools.reduce(builder.or_, carriers, fourth), builder.or_)
    spare_bits = builder.and_(used_bits, used_bits.type(_SPARE_BITS))
    is_outlier = builder.icmp_unsigned("!=", spare_bits, spare_bits.type(0))
    with builder.if_else(is_outlier) as (store_original, store_compressed):
        with store_original:
            _emit_store_quad(builder, target, original)
        with store_compressed:
            for carrier, mask, shift in _BIT_FIELDS:
                move = builder.shl if shift > 0 else builder.lshr
                field = builder.and_(fourth, constant_like(fourth, mask))
                moved = move(field, constant_like(field, abs(shift)))
                carriers[carrier] = builder.or_(carriers[carrier], moved)
            _emit_store_quad(builder, target, carriers)
    return builder.select(is_outlier, I64(QUAD_BYTES), I64(_COMPRESSED_QUAD_BYTES))  # type: ignore[no-any-return]


@llvm_intrinsic
def _decompress_quad(builder: Any, source: BytePtr, target: BytePtr, base_exponent: int) -> None:
    carriers = emit_loads(builder, source, I32_VECTOR, count=3, stride_bytes=VECTOR_BYTES)
    fourth = i32_constant(0)
    for carrier, mask, shift in _BIT_FIELDS:
        shift_back = builder.lshr if shift > 0 else builder.shl
        field = shift_back(carriers[carrier], i32_constant(abs(shift)))
        fourth = builder.or_(fourth, builder.and_(field, _mask_for_pairs(mask)))
    vectors = [builder.and_(vector, _mask_for_pairs(0xFFFF ^ _SPARE_BITS)) for vector in carriers]
    vectors.append(fourth)
    base_pair = builder.mul(builder.trunc(base_exponent, I32), I32(0x10001))
    bases = emit_splat(builder, base_pair)
    _emit_store_quad(builder, target, [builder.add(vector, bases) for vector in vectors])


@llvm_intrinsic
def _prefetch(builder: Any, pointer: BytePtr) -> None:
    emit_prefetch(builder, pointer, locality=_PREFETCH_LOCALITY)


@inlined
def _consume(source: BytePtr, num_bytes: int, prefetch: bool) -> BytePtr:
    """Returns `source` advanced by `num_bytes`, and with `prefetch` prefetches as many bytes further on.

    Every byte must be consumed here: a cache line that is not prefetched costs as much as a dozen quads.
    """
    if prefetch:
        for offset in range(0, num_bytes, CACHE_LINE_BYTES):
            _prefetch(advance(source, _PREFETCH_DISTANCE_BYTES + offset))
    return advance(source, num_bytes)


@inlined
def flags_bytes(k: int) -> int:
    """Returns the size of the flags at the start of a panel of `k` rows."""
    return ceil_div(k // QUAD_ROWS, VECTOR_BYTES) * VECTOR_BYTES


@inlined
def read_flags(panel: BytePtr, k: int, flags: BytePtr, prefetch: bool) -> BytePtr:
    """Copies a panel's flags to `flags` while they are in the CPU cache, and returns its first quad."""
    num_quads = k // QUAD_ROWS
    for offset in range(0, num_quads, QUAD_BYTES):
        _copy_quad(advance(panel, offset), advance(flags, offset))
    return _consume(panel, flags_bytes(k), prefetch)


@inlined
def decompress(
    flags: BytePtr, source: BytePtr, num_rows: int, base_exponent: int, target: BytePtr, prefetch: bool
) -> BytePtr:
    """Decompresses `num_rows` rows of a panel from `source` to `target`, and returns the next quad."""
    for quad in range(num_rows // QUAD_ROWS):
        if flags[quad]:
            _copy_quad(source, advance(target, quad * QUAD_BYTES))
            source = _consume(source, QUAD_BYTES, prefetch)
        else:
            _decompress_quad(source, advance(target, quad * QUAD_BYTES), base_exponent)
            source = _consume(source, _COMPRESSED_QUAD_BYTES, prefetch)
    return source
