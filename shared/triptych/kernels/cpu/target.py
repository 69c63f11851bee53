"""The vector width and tile shape for the CPU that Numba compiles for."""

import platform

from llvmlite import binding
from numba import config

CPU_NAME: str = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = (
    binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
"""LLVM's feature string, such as "+avx2,+fma,-avx512f"."""
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
IS_ZEN = CPU_NAME.startswith("znver")


def _has_feature(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


_HAS_AVX512 = _has_feature("avx512f")

# A tile's accumulators must stay in registers: 24 of AVX-512's 32, or 12 of AVX2's 16. On any other CPU,
# LLVM splits the AVX2 shape into whatever vectors there are.
LANES = 16 if _HAS_AVX512 else 8
"""The number of float32 values in a SIMD vector."""
NR_VECTORS = 4 if _HAS_AVX512 else 2
"""The number of vectors in one row of a tile."""
MR = 6
"""The number of rows in a tile."""
NR = LANES * NR_VECTORS
"""The number of columns in a tile, and so in a panel."""
CACHE_LINE_BYTES = 64

HAS_BYTE_PRODUCTS = _has_feature("avx512bw" if _HAS_AVX512 else "avx2")
"""Whether the CPU multiplies vectors of bytes, and adds adjacent products in 16 bits."""
HAS_VNNI = _has_feature("avx512vnni" if _HAS_AVX512 else "avxvnni")
"""Whether one instruction adds four products of bytes to each lane."""
MULTIPLIES_BFLOAT16 = IS_ZEN and _has_feature("avx512bf16")
"""Whether the CPU multiplies pairs of bfloat16 as fast as single floats. Intel's vector units do not."""
HAS_ONE_INTEGER_MULTIPLIER = CPU_NAME in ("znver1", "znver2")
"""Whether integer vectors are multiplied at half the rate of float ones."""

COMPRESSES_BFLOAT16 = _HAS_AVX512
"""Whether to compress weights. With narrower vectors, decompressing takes longer than the reads it saves."""
UPCAST_COMPETES_WITH_FMA = IS_X86 and not IS_ZEN
"""Whether upcasting any weight to float32 takes the issue slot of a multiplication, as on Intel's cores."""
CAN_UPCAST_FLOAT16 = _has_feature("f16c") or _IS_ARM
"""Whether the CPU has an instruction that converts float16 to float32."""
