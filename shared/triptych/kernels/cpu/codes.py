"""QuantizedWeight panels, which are widened a few lines at a time, and FP8 numbers.

A panel is each group's PANEL scales, then as many offsets if it has any, then the lines of codes. A line of
4-bit codes pairs a column (low half of a byte) with the one LANES further on.
"""

from typing import Any

from llvmlite import ir

from triptych.kernels.cpu.jit import I32, Bytes, Floats, at, call, inlined, native
from triptych.kernels.cpu.target import LANES, PANEL, WIDENS_FLOAT16
from triptych.kernels.cpu.tile import prefetch
from triptych.kernels.cpu.vectors import VECTOR, WORDS, Vector, emit_splat, fma, load, store
from triptych.kernels.quantization import FP8_MAX

_I8, _FLOAT = ir.IntType(8), ir.FloatType()
_REBIAS = 127 - 7
_SMALLEST_STEP = 2.0**-9
_AHEAD_BYTES = 2048


def _all(number: int) -> Any:
    return WORDS([number] * LANES)


def _emit_load_bytes(builder: Any, source: Any) -> Any:
    return builder.load(builder.bitcast(source, ir.VectorType(_I8, LANES).as_pointer()), align=1)


@native
def load_fp8(builder: Any, source: Bytes) -> Vector:
    if WIDENS_FLOAT16:
        # With the bit after its sign cleared, this is the float16 of a 256th of the number.
        shorts = ir.VectorType(ir.IntType(16), LANES)
        moved = builder.shl(builder.sext(_emit_load_bytes(builder, source), shorts), shorts([7] * LANES))
        halves = builder.bitcast(
            builder.and_(moved, shorts([~0x4000] * LANES)), ir.VectorType(ir.HalfType(), LANES)
        )
        return builder.fmul(builder.fpext(halves, VECTOR), VECTOR([256.0] * LANES))
    codes = builder.zext(_emit_load_bytes(builder, source), WORDS)
    size = builder.and_(codes, _all(0x7F))
    normal = builder.add(builder.shl(size, _all(20)), _all(_REBIAS << 23))
    # Worked out apart, since arithmetic on float32's own denormals is slow.
    small = builder.fmul(builder.sitofp(size, VECTOR), VECTOR([_SMALLEST_STEP] * LANES))
    bits = builder.select(builder.icmp_signed("<", size, _all(8)), builder.bitcast(small, WORDS), normal)
    return builder.bitcast(builder.or_(bits, builder.shl(builder.xor(codes, size), _all(24))), VECTOR)


@native
def store_fp8(builder: Any, target: Bytes, value: float) -> None:
    """Rounds to the nearest, or to even, and stops at the largest."""
    size = call(builder, "llvm.fabs.f32", _FLOAT, value)
    size = builder.select(builder.fcmp_ordered("<", size, _FLOAT(FP8_MAX)), size, _FLOAT(FP8_MAX))
    bits = builder.bitcast(size, I32)
    odd = builder.and_(builder.lshr(bits, I32(20)), I32(1))
    normal = builder.lshr(builder.add(bits, builder.add(odd, I32(0x7FFFF - (_REBIAS << 23)))), I32(20))
    # Beside this number, float32's last bit is FP8's smallest step.
    small = builder.bitcast(builder.fadd(size, _FLOAT(_SMALLEST_STEP * 2**23)), I32)
    code = builder.select(builder.fcmp_ordered("<", size, _FLOAT(8 * _SMALLEST_STEP)), small, normal)
    sign = builder.and_(builder.lshr(builder.bitcast(value, I32), I32(24)), I32(0x80))
    builder.store(builder.trunc(builder.or_(code, sign), _I8), target)


@native
def _look_up(builder: Any, source: Bytes, shift: int, first: Vector, last: Vector) -> Vector:
    codes = builder.lshr(
        builder.zext(_emit_load_bytes(builder, source), WORDS), emit_splat(builder, builder.trunc(shift, I32))
    )
    lanes, parts = builder.and_(codes, _all(LANES - 1)), []
    for entries in (first, last)[: 16 // LANES]:
        # LLVM makes one permutation of this.
        values = VECTOR(ir.Undefined)
        for lane in map(I32, range(LANES)):
            values = builder.insert_element(
                values, builder.extract_element(entries, builder.extract_element(lanes, lane)), lane
            )
        parts.append(values)
    return builder.select(
        builder.icmp_signed("==", builder.and_(codes, _all(8)), _all(0)), parts[0], parts[-1]
    )


@inlined
def widen_lines(
    codes: Bytes, lines: int, table: Floats, four_bits: bool, scales: Floats, offsets: Floats, target: Floats
) -> None:
    """Lines of one group, to float32."""
    first, last = load(table, 0), load(table, 16 - LANES)
    for column in range(0, PANEL, 2 * LANES):
        scale, next_scale = load(scales, column), load(scales, column + LANES)
        offset, next_offset = load(offsets, column), load(offsets, column + LANES)
        for line in range(lines):
            place = line * PANEL + column
            source = at(codes, place // 2 if four_bits else place)
            if not column:
                prefetch(at(source, _AHEAD_BYTES))
            if four_bits:
                low, high = _look_up(source, 0, first, last), _look_up(source, 4, first, last)
            else:
                low, high = load_fp8(source), load_fp8(at(source, LANES))
            store(target, place, fma(low, scale, offset))
            store(target, place + LANES, fma(high, next_scale, next_offset))
