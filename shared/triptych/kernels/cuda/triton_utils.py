"""Helpers that several Triton kernels use: padded sizes, tiles of ragged batches, and FP8 conversions."""

from typing import TypeAlias

import triton
import triton.language as tl

# Triton reads the annotations `int` and `float` as fixed types, and would stop specializing on the value.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
PROGRAMS_TO_FILL_GPU = 512
"""About four for each of an H100's 132 multiprocessors. It has not been tuned."""
_MIN_PADDED_SEGMENTS = 256


def pad_to_power_of_2(size: int, minimum: int = 16) -> int:
    """Rounds a size up for Triton, whose tensors' sides are powers of two, and at least 16 in `tl.dot`."""
    return max(1 << (int(size) - 1).bit_length(), minimum)


def max_num_tiles(num_tokens: int, num_segments: int, block_m: int) -> int:
    """Returns an upper bound on the number of tiles that `find_tile` cuts a batch into."""
    return min(num_segments, num_tokens) + num_tokens // block_m


def pad_num_segments(num_segments: int) -> int:
    """Returns BLOCK_SEGMENTS for `find_tile`. It is coarse, since each value is compiled separately."""
    return pad_to_power_of_2(num_segments, minimum=_MIN_PADDED_SEGMENTS)


@triton.jit
def find_tile(
    segment_lens_ptr: Pointer, num_segments: Scalar, BLOCK_M: tl.constexpr, BLOCK_SEGMENTS: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """Locates tile number `program_id(0)` of a ragged batch.

    A segment is the adjacent tokens of one sequence or one expert, and is cut into tiles of BLOCK_M tokens.
    Returns the tile's segment, its first token and the end of its segment. A program beyond the last tile
    gets an empty range.
    """
    tile = tl.program_id(0)
    segments = tl.arange(0, BLOCK_SEGMENTS)
    segment_lens = tl.load(segment_lens_ptr + segments, mask=segments < num_segments, other=0).to(tl.int32)
    tiles_per_segment = (segment_lens + BLOCK_M - 1) // BLOCK_M
    is_earlier = tl.cumsum(tiles_per_segment, 0) <= tile
    segment = tl.sum(is_earlier.to(tl.int32))
    segment_start = tl.sum(tl.where(is_earlier, segment_lens, 0))
    num_earlier_tiles = tl.sum(tl.where(is_earlier, tiles_per_segment, 0))
    first_token = segment_start + (tile - num_earlier_tiles) * BLOCK_M
    segment_end = segment_start + tl.sum(tl.where(segments == segment, segment_lens, 0))
    return segment, first_token, segment_end


# FP8 is handled as bytes, since Triton has no e4m3 before sm_89.
@triton.jit
def fp8_to_float32(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.uint16)
    # These bits are the float16 of a 256th of the number.
    float16_bits = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16)
    return float16_bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def float_to_fp8(values: tl.tensor) -> tl.tensor:
    """Converts floats to FP8 bytes, rounding to nearest even and saturating at 448."""
    x = values.to(tl.float32)
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    # FP8 has 20 fewer mantissa bits than float32, and its exponent's bias is less by 120.
    is_odd = (bits >> 20) & 1
    normal = (bits + is_odd + 0x7FFFF - (120 << 23)) >> 20
    # After this addition, float32's last bit is worth one denormal step of FP8.
    denormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xFF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(magnitude < 0.015625, denormal, normal) | sign).to(tl.uint8)
