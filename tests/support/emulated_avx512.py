"""A pytest plugin that builds the CPU kernels as for AVX-512 with VNNI and bfloat16, to run on any CPU.

LLVM splits the wide vectors, and the two dot-product instructions are replaced by what Intel's manual says
that they compute. So this tests layouts and arithmetic, but not the instructions themselves.
"""

import hashlib
from pathlib import Path

from llvmlite import ir

from triptych.kernels.cpu import target

target.LANES = 16
target.NR_VECTORS = 4
target.NR = 64
target.COMPRESSES_BFLOAT16 = target.HAS_VNNI = target.MULTIPLIES_BFLOAT16 = True
target.HAS_BYTE_PRODUCTS = target.HAS_ONE_INTEGER_MULTIPLIER = target.UPCAST_COMPETES_WITH_FMA = False
# The features name the folder of compiled kernels.
target.FEATURES += hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

from triptych.kernels.cpu import jit  # noqa: E402

WORDS = ir.VectorType(ir.IntType(32), 16)
FLOATS = ir.VectorType(ir.FloatType(), 16)
real_emit_call = jit.emit_call


def emit_vpdpbusd(builder, total, unsigned, signed):
    for byte in range(4):
        to_top = WORDS([24 - 8 * byte] * 16)
        left = builder.lshr(builder.shl(unsigned, to_top), WORDS([24] * 16))
        right = builder.ashr(builder.shl(signed, to_top), WORDS([24] * 16))
        total = builder.add(total, builder.mul(left, right))
    return total


def emit_vdpbf16ps(builder, total, *operands):
    for shift in (0, 16):
        halves = [
            builder.and_(builder.shl(each, WORDS([shift] * 16)), WORDS([-1 << 16] * 16)) for each in operands
        ]
        total = builder.fadd(total, builder.fmul(*(builder.bitcast(half, FLOATS) for half in halves)))
    return total


def emit_call(builder, name, return_type, *arguments):
    if name == "llvm.x86.avx512.vpdpbusd.512":
        return emit_vpdpbusd(builder, *arguments)
    if name == "llvm.x86.avx512bf16.dpbf16ps.512":
        return emit_vdpbf16ps(builder, *arguments)
    return real_emit_call(builder, name, return_type, *arguments)


jit.emit_call = emit_call
