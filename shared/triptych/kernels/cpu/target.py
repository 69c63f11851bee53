"""The vector and tile shapes for the processor that Numba compiles for."""

import platform

from llvmlite import binding
from numba import config

CPU_NAME: str = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES: str = (
    binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


# A tile's sums must stay in registers: 24 of AVX-512's 32, or 12 of AVX2's 16. LLVM splits the
# narrower shape into whatever vectors another processor has.
LANES, TILE_VECTORS = (16, 4) if _has("avx512f") else (8, 2)
TILE_ROWS = 6
PANEL = LANES * TILE_VECTORS
"""The columns of a tile, and so of a panel of weights and of a cache block."""

COMPACTS = LANES == 16
"""With narrower vectors, expanding compact weights takes longer than reading plain ones."""
WIDENING_DELAYS = IS_X86 and not CPU_NAME.startswith("znver")
"""On Intel's cores, widening a value takes the place of a multiplication."""
WIDENS_FLOAT16 = _has("f16c") or platform.machine().lower() in ("aarch64", "arm64")
