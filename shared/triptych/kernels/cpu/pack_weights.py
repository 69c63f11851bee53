"""Transposes a plain weight into panels, and compresses them if asked. A task is one panel.

The weight is given as the address of each panel column's row, so it is read where it lies, in a mapped file.
The order of those addresses is what interleaves projections, pairs bfloat16 columns and pads the last panel.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from triptych.kernels.cpu.compression import QUAD_BYTES, QUAD_ROWS, compress_quad, flags_bytes
from triptych.kernels.cpu.groups import emit_load_vector, emit_pick, emit_store_vector
from triptych.kernels.cpu.jit import (
    I64,
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    as_bytes,
    byte_ptr,
    kernel,
    llvm_intrinsic,
    operands_reader,
)
from triptych.kernels.cpu.target import NR

_BLOCK_ROWS = 16
_BLOCK_ROW_BYTES = 16
"""Blocks are transposed within 128 bits, where a shuffle is one instruction on every CPU."""
_INPUTS_PER_SLICE = 128
"""The number of panel rows that are transposed at a time, few enough to stay in the first-level cache."""
_SLICE_BYTES = 2 * _INPUTS_PER_SLICE * NR
COMPRESS_SCRATCH_FLOATS = (_SLICE_BYTES + QUAD_BYTES) // 4


class PackWeight(NamedTuple):
    """The operands of copying rows of `width` elements into panels of [width, NR]."""

    rows: IntPtr
    """[num_panels, NR] The address of each column's row."""
    width: int
    element_size: int
    """2 or 4 bytes."""
    panels: BytePtr


class CompressWeight(NamedTuple):
    """The operands of compressing rows of `width` bfloat16 values into panels that hold zeros."""

    rows: IntPtr
    """[num_panels, NR] The address of each column's row."""
    width: int
    base_exponent: int
    panel_sizes: IntPtr
    """[num_panels] Receives the size of each panel in bytes."""
    is_dry_run: int
    """1 to find only the sizes, without reading the operands below."""
    panels: BytePtr
    panel_offsets: IntPtr


_read_pack_weight = operands_reader(PackWeight)
_read_compress_weight = operands_reader(CompressWeight)


def _emit_concat(builder: Any, vectors: list[Any]) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    first = _emit_concat(builder, vectors[: len(vectors) // 2])
    second = _emit_concat(builder, vectors[len(vectors) // 2 :])
    return emit_pick(builder, first, second, list(range(2 * first.type.count)))


def _make_transpose_block(element_size: int) -> Any:
    """Builds an intrinsic that stores _BLOCK_ROW_BYTES of each of _BLOCK_ROWS rows as a panel's columns."""
    size = _BLOCK_ROW_BYTES // element_size
    piece_type = ir.VectorType(ir.IntType(8 * element_size), size)
    half = size // 2
    low_halves = [
        start + index + vector_start
        for start in range(0, _BLOCK_ROWS, size)
        for index in range(half)
        for vector_start in (0, _BLOCK_ROWS)
    ]
    high_halves = [index + half for index in low_halves]

    @llvm_intrinsic
    def transpose_block(builder: Any, rows: IntPtr, offset_bytes: int, target: BytePtr) -> None:
        pieces = []
        for row in range(_BLOCK_ROWS):
            address = builder.add(builder.load(builder.gep(rows, [I64(row)])), offset_bytes)
            pieces.append(emit_load_vector(builder, builder.inttoptr(address, target.type), piece_type))
        # Each 128 bits of these vectors is a square, which log2(size) rounds of interleaving transpose.
        vectors = [_emit_concat(builder, pieces[row::size]) for row in range(size)]
        for _ in range(size.bit_length() - 1):
            vectors = [
                emit_pick(builder, vectors[row], vectors[row + half], indices)
                for row in range(half)
                for indices in (low_halves, high_halves)
            ]
        for index, vector in enumerate(vectors):
            emit_store_vector(builder, builder.gep(target, [I64(index * NR * element_size)]), vector)

    return transpose_block


_transpose_16bit_block = _make_transpose_block(2)
_transpose_32bit_block = _make_transpose_block(4)


@kernel
def _transpose_slice(rows: IntPtr, start: int, count: int, element_size: int, target: BytePtr) -> None:
    """Writes `count` elements of each of NR rows, from the `start`-th on, to target[count, NR]."""
    first_byte = start * element_size
    num_bytes = count * element_size
    whole_bytes = num_bytes - num_bytes % _BLOCK_ROW_BYTES
    for column in range(0, NR, _BLOCK_ROWS):
        for offset in range(0, whole_bytes, _BLOCK_ROW_BYTES):
            block = advance(target, offset * NR + column * element_size)
            if element_size == 2:
                _transpose_16bit_block(advance(rows, column), first_byte + offset, block)
            else:
                _transpose_32bit_block(advance(rows, column), first_byte + offset, block)
    for offset in range(whole_bytes, num_bytes):
        byte = offset % element_size
        for column in range(NR):
            value = byte_ptr(rows[column])[first_byte + offset]
            target[(offset - byte) * NR + column * element_size + byte] = value


@kernel
def run_pack_weight(operands: IntPtr, task: int) -> None:
    """Computes one task of a `PackWeight`."""
    op = _read_pack_weight(operands)
    for start in range(0, op.width, _INPUTS_PER_SLICE):
        target = advance(op.panels, (task * op.width + start) * NR * op.element_size)
        count = min(_INPUTS_PER_SLICE, op.width - start)
        _transpose_slice(advance(op.rows, task * NR), start, count, op.element_size, target)


@kernel
def run_compress_weight(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `CompressWeight`, with COMPRESS_SCRATCH_FLOATS of scratch memory."""
    op = _read_compress_weight(operands)
    quads = as_bytes(scratch)
    discarded = advance(quads, _SLICE_BYTES)
    panel = discarded if op.is_dry_run else advance(op.panels, op.panel_offsets[task])
    size = flags_bytes(op.width)
    for start in range(0, op.width, _INPUTS_PER_SLICE):
        count = min(_INPUTS_PER_SLICE, op.width - start)
        _transpose_slice(advance(op.rows, task * NR), start, count, 2, quads)
        for index in range(count // QUAD_ROWS):
            target = discarded if op.is_dry_run else advance(panel, size)
            num_bytes = compress_quad(advance(quads, index * QUAD_BYTES), target, op.base_exponent)
            size += num_bytes
            if num_bytes == QUAD_BYTES and not op.is_dry_run:
                panel[start // QUAD_ROWS + index] = 1
    op.panel_sizes[task] = size
