"""bfloat16 panels in three quarters of the bytes, with nothing lost.

A step of few rows takes as long as reading the weights does. Nearly all of a matrix's exponents lie within
16 of each other, so with the lowest subtracted, four bits of each value are zero. A group is four vectors
of a panel; three of them carry the fourth in those bits. The rare group with a value outside the range is
kept whole.

A compact panel is a byte for each group, 1 if it is whole, padded to full vectors; and then the groups.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from triptych.kernels.cpu.jit import I32, I64, Bytes, at, call, inlined, native
from triptych.kernels.cpu.target import CPU_NAME, LANES, PANEL
from triptych.kernels.cpu.tile import CACHE_LINE
from triptych.kernels.cpu.vectors import VECTOR, WORDS, emit_load, emit_splat, emit_store

VECTOR_BYTES = 4 * LANES
GROUP_BYTES = 4 * VECTOR_BYTES
GROUP_LINES = GROUP_BYTES // (2 * PANEL)
_SPARE = 0x7800
# For each piece of the fourth value: the vector that carries it, its bits, and how far left it is moved.
_PIECES = ((0, 0x000F, 11), (1, 0x00F0, 7), (2, 0x0700, 3), (2, 0x8000, -1))
_AHEAD_BYTES = 4096
# Zen reads a tenth faster if told that the data will not be used again.
_LOCALITY = 0 if CPU_NAME.startswith("znver") else 2

Halves = NDArray[np.uint16]


def choose_floor(values: Halves) -> int:
    """The bits of the lowest exponent, such that most values fit."""
    sample = values.reshape(-1)[:: values.size // 20_000 | 1]
    counts = np.bincount(sample >> 7 & 0xFF, minlength=256)
    return int(np.convolve(counts, np.ones(16, np.int64), "valid").argmax()) << 7


def compress(panels: Halves, floor: int) -> tuple[Halves, NDArray[np.int64]]:
    """[panel, line, PANEL] -> the compact panels, one after another, and the size of each in bytes."""
    whole = panels.reshape(len(panels), -1, 4, 2 * LANES)
    groups = whole - np.uint16(floor)
    is_whole = (np.bitwise_or.reduce(groups.reshape(*whole.shape[:2], -1), axis=2) & _SPARE).astype(bool)
    for carrier, bits, shift in _PIECES:
        piece = groups[:, :, 3] & bits
        groups[:, :, carrier] |= piece << shift if shift > 0 else piece >> -shift
    groups[is_whole] = whole[is_whole]

    flags = np.pad(is_whole, ((0, 0), (0, -is_whole.shape[1] % VECTOR_BYTES))).view(np.uint16)
    vectors = np.concatenate([each.reshape(len(panels), -1, 2 * LANES) for each in (flags, groups)], axis=1)
    kept = np.ones(vectors.shape[:2], bool)
    kept[:, flags.shape[1] // (2 * LANES) + 3 :: 4] = is_whole
    return vectors[kept].reshape(-1), kept.sum(axis=1) * VECTOR_BYTES


def _emit_vectors(builder: Any, start: Any, count: int) -> list[Any]:
    return [builder.gep(start, [I64(index * VECTOR_BYTES)]) for index in range(count)]


def _emit_group(builder: Any, target: Any, vectors: list[Any]) -> None:
    for place, words in zip(_emit_vectors(builder, target, 4), vectors, strict=True):
        emit_store(builder, place, builder.bitcast(words, VECTOR))


def _in_both_halves(bits: int) -> Any:
    return WORDS([bits << 16 | bits] * LANES)


@native
def _copy_group(builder: Any, source: Bytes, target: Bytes) -> None:
    _emit_group(
        builder, target, [emit_load(builder, each, WORDS) for each in _emit_vectors(builder, source, 4)]
    )


@native
def _expand_group(builder: Any, source: Bytes, target: Bytes, floor: int) -> None:
    carriers = [emit_load(builder, each, WORDS) for each in _emit_vectors(builder, source, 3)]
    fourth = WORDS([0] * LANES)
    for carrier, bits, shift in _PIECES:
        moved = (builder.lshr if shift > 0 else builder.shl)(carriers[carrier], WORDS([abs(shift)] * LANES))
        fourth = builder.or_(fourth, builder.and_(moved, _in_both_halves(bits)))
    values = [*(builder.and_(each, _in_both_halves(0xFFFF ^ _SPARE)) for each in carriers), fourth]
    floors = emit_splat(builder, builder.mul(builder.trunc(floor, I32), I32(0x10001)))
    _emit_group(builder, target, [builder.add(each, floors) for each in values])


@native
def _prefetch(builder: Any, line: Bytes) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(_LOCALITY), I32(1))


@inlined
def _passing(source: Bytes, size: int, prefetch: bool) -> Bytes:
    """Moves on by `size` bytes. A line that the prefetching skips costs as much as a dozen groups."""
    if prefetch:
        for offset in range(0, size, CACHE_LINE):
            _prefetch(at(source, _AHEAD_BYTES + offset))
    return at(source, size)


@inlined
def read_flags(panel: Bytes, depth: int, flags: Bytes, prefetch: bool) -> Bytes:
    """Copies the flags while they are in the processor's cache, and returns the first group."""
    groups = depth // GROUP_LINES
    for offset in range(0, groups, GROUP_BYTES):
        _copy_group(at(panel, offset), at(flags, offset))
    return _passing(panel, -(-groups // VECTOR_BYTES) * VECTOR_BYTES, prefetch)


@inlined
def expand(flags: Bytes, source: Bytes, lines: int, floor: int, target: Bytes, prefetch: bool) -> Bytes:
    """Writes `lines` lines of the plain panel, and returns the group that comes next."""
    for group in range(lines // GROUP_LINES):
        if flags[group]:
            _copy_group(source, at(target, group * GROUP_BYTES))
            source = _passing(source, GROUP_BYTES, prefetch)
        else:
            _expand_group(source, at(target, group * GROUP_BYTES), floor)
            source = _passing(source, GROUP_BYTES - VECTOR_BYTES, prefetch)
    return source
