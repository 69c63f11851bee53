"""Looks token embeddings up in a packed linear layer, so that a tied head is their only copy.

A token's embedding is one column of a panel. A task is TOKENS_PER_TASK tokens.
"""

from typing import NamedTuple

from triptych.kernels.cpu.compression import QUAD_BYTES, QUAD_ROWS, decompress, read_flags
from triptych.kernels.cpu.gemm import COMPRESSED_BFLOAT16, FLOAT16, FLOAT32
from triptych.kernels.cpu.jit import (
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    as_bytes,
    as_floats,
    operands_reader,
    standalone,
)
from triptych.kernels.cpu.microkernel import upcast_bfloat16, upcast_float16
from triptych.kernels.cpu.target import NR

TOKENS_PER_TASK = 4
_ROWS_PER_STEP = 32
"""The number of a panel's rows that are converted to float32 at a time."""
_STEP_FLOATS = _ROWS_PER_STEP * NR


class Embedding(NamedTuple):
    """The operands of out[num_tokens, width] = weight[token_ids], for a weight that is not quantized."""

    weight: BytePtr
    weight_format: int
    panel_offsets: IntPtr
    base_exponent: int
    token_ids: IntPtr
    num_tokens: int
    width: int
    out: FloatPtr
    out_stride: int


_read_embedding = operands_reader(Embedding)


def scratch_floats(width: int) -> int:
    """The scratch memory of a task: a step's rows as float32 and as bfloat16, and a panel's flags."""
    return 2 * _STEP_FLOATS + width + QUAD_BYTES


@standalone
def run_embedding(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of an `Embedding`."""
    op = _read_embedding(operands)
    decompressed = as_bytes(advance(scratch, _STEP_FLOATS))
    flags = as_bytes(advance(scratch, 2 * _STEP_FLOATS))
    for token in range(task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, op.num_tokens)):
        panel_index, column = divmod(op.token_ids[token], NR)
        panel = advance(op.weight, op.panel_offsets[panel_index])
        if op.weight_format == COMPRESSED_BFLOAT16:
            panel = read_flags(panel, op.width, flags, prefetch=True)
        for first_row in range(0, op.width, _ROWS_PER_STEP):
            num_rows = min(_ROWS_PER_STEP, op.width - first_row)
            rows = scratch
            if op.weight_format == COMPRESSED_BFLOAT16:
                next_flags = advance(flags, first_row // QUAD_ROWS)
                panel = decompress(next_flags, panel, num_rows, op.base_exponent, decompressed, prefetch=True)
                upcast_bfloat16(decompressed, num_rows, rows)
            elif op.weight_format == FLOAT32:
                rows = advance(as_floats(panel), first_row * NR)
            elif op.weight_format == FLOAT16:
                upcast_float16(advance(panel, 2 * first_row * NR), num_rows, rows)
            else:
                upcast_bfloat16(advance(panel, 2 * first_row * NR), num_rows, rows)
            for row in range(num_rows):
                op.out[token * op.out_stride + first_row + row] = rows[row * NR + column]
