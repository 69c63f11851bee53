"""What several Triton kernels use."""

from typing import TypeAlias

import triton
import triton.language as tl

# Triton reads `int` and `float` as widths, and would stop specialising on such an argument's value.
Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
_LEAST_COUNTS = 256


def padded(size: int, least: int = 16) -> int:
    """A block's sides are powers of two, and those of a product at least 16."""
    return max(1 << (int(size) - 1).bit_length(), least)


def most_tiles(rows: int, groups: int, height: int) -> int:
    return min(groups, rows) + rows // height


def padded_counts(groups: int) -> int:
    """Few values, since each is compiled apart."""
    return padded(groups, _LEAST_COUNTS)


@triton.jit
def find_tile(counts: Pointer, groups: Number, HEIGHT: tl.constexpr, COUNTS: tl.constexpr) -> Block:
    """Groups of adjacent rows are cut into tiles. This program's group, its first row and the group's end."""
    tile, numbers = tl.program_id(0), tl.arange(0, COUNTS)
    rows = tl.load(counts + numbers, numbers < groups, 0).to(tl.int32)
    tiles = (rows + HEIGHT - 1) // HEIGHT
    before = tl.cumsum(tiles, 0) <= tile
    group, start = tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, rows, 0))
    first = start + (tile - tl.sum(tl.where(before, tiles, 0))) * HEIGHT
    return group, first, start + tl.sum(tl.where(numbers == group, rows, 0))


# FP8 is handled as bytes, since Triton has no e4m3 before sm_89.
@triton.jit
def widen_fp8(codes: Block) -> Block:
    bits = codes.to(tl.uint16)
    # This is the float16 of a 256th of the number.
    halves = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    return halves.to(tl.float32) * 256.0


@triton.jit
def narrow_fp8(values: Block) -> Block:
    """Rounds to the nearest, or to even, and stops at the largest."""
    wide = values.to(tl.float32)
    size = tl.minimum(tl.abs(wide), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + ((bits >> 20) & 1) + 0x7FFFF - (120 << 23)) >> 20
    # Beside this number, float32's last bit is FP8's smallest step.
    small = (size + 16384.0).to(tl.int32, bitcast=True) & 0xFF
    sign = (wide.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, small, normal) | sign).to(tl.uint8)
