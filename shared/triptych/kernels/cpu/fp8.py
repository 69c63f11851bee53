"""Conversions between float32 and FP8 (e4m3), for quantized weights and the KV cache."""

from typing import Any

from llvmlite import ir

from triptych.kernels.cpu.jit import F32, I8, I32, BytePtr, emit_call, llvm_intrinsic
from triptych.kernels.cpu.target import CAN_UPCAST_FLOAT16, LANES
from triptych.kernels.cpu.vectors import (
    F16_VECTOR,
    F32_VECTOR,
    I32_VECTOR,
    Vector,
    emit_load_bytes,
    f32_constant,
    i32_constant,
)
from triptych.kernels.quantization import FP8_MAX

_I16_VECTOR = ir.VectorType(ir.IntType(16), LANES)
_EXPONENT_BIAS_DIFFERENCE = 127 - 7
_MANTISSA_BITS_DIFFERENCE = 23 - 3
_DENORMAL_STEP = 2.0**-9
"""The distance between FP8's denormal numbers, which are the 8 codes of least magnitude."""


def _emit_upcast_through_float16(builder: Any, codes: Any) -> Any:
    # With the bit after its sign cleared, the shifted code is the float16 of a 256th of the number.
    shifted = builder.shl(builder.sext(codes, _I16_VECTOR), _I16_VECTOR([7] * LANES))
    bits = builder.and_(shifted, _I16_VECTOR([~0x4000] * LANES))
    scaled_down = builder.fpext(builder.bitcast(bits, F16_VECTOR), F32_VECTOR)
    return builder.fmul(scaled_down, f32_constant(256.0))


def _emit_upcast_with_integers(builder: Any, codes: Any) -> Any:
    codes = builder.zext(codes, I32_VECTOR)
    magnitude = builder.and_(codes, i32_constant(0x7F))
    normal = builder.shl(magnitude, i32_constant(_MANTISSA_BITS_DIFFERENCE))
    normal = builder.add(normal, i32_constant(_EXPONENT_BIAS_DIFFERENCE << 23))
    # Denormals are converted separately, since arithmetic on float32's own denormals is slow.
    denormal = builder.fmul(builder.sitofp(magnitude, F32_VECTOR), f32_constant(_DENORMAL_STEP))
    is_denormal = builder.icmp_signed("<", magnitude, i32_constant(8))
    bits = builder.select(is_denormal, builder.bitcast(denormal, I32_VECTOR), normal)
    sign = builder.shl(builder.xor(codes, magnitude), i32_constant(24))
    return builder.bitcast(builder.or_(bits, sign), F32_VECTOR)


@llvm_intrinsic
def load_fp8(builder: Any, source: BytePtr) -> Vector:
    """Loads LANES FP8 numbers as float32."""
    codes = emit_load_bytes(builder, source)
    if CAN_UPCAST_FLOAT16:
        return _emit_upcast_through_float16(builder, codes)
    return _emit_upcast_with_integers(builder, codes)


@llvm_intrinsic
def store_fp8(builder: Any, target: BytePtr, value: float) -> None:
    """Stores one float32 as FP8, rounding to nearest even and saturating at FP8_MAX."""
    magnitude = emit_call(builder, "llvm.fabs.f32", F32, value)
    is_in_range = builder.fcmp_ordered("<", magnitude, F32(FP8_MAX))
    magnitude = builder.select(is_in_range, magnitude, F32(FP8_MAX))
    bits = builder.bitcast(magnitude, I32)
    is_odd = builder.and_(builder.lshr(bits, I32(_MANTISSA_BITS_DIFFERENCE)), I32(1))
    round_and_rebias = builder.add(is_odd, I32(0x7FFFF - (_EXPONENT_BIAS_DIFFERENCE << 23)))
    normal = builder.lshr(builder.add(bits, round_and_rebias), I32(_MANTISSA_BITS_DIFFERENCE))
    # After this addition, float32's last bit is worth one denormal step of FP8.
    denormal = builder.bitcast(builder.fadd(magnitude, F32(_DENORMAL_STEP * 2**23)), I32)
    is_denormal = builder.fcmp_ordered("<", magnitude, F32(8 * _DENORMAL_STEP))
    code = builder.select(is_denormal, denormal, normal)
    sign = builder.and_(builder.lshr(builder.bitcast(value, I32), I32(24)), I32(0x80))
    builder.store(builder.trunc(builder.or_(code, sign), I8), target)
