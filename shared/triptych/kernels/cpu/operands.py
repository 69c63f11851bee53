"""Turns tensors into addresses for compiled kernels, which trust them, so shapes are checked here."""

import functools

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.cpu import delta_net
from triptych.kernels.interface import AttentionMetadata, PagedState


def matrix_ptr(x: Tensor, num_rows: int, num_columns: int, dtype: torch.dtype = torch.float32) -> int:
    """Returns a matrix's address, after checking its shape, its type and that each row is contiguous."""
    if x.shape != (num_rows, num_columns) or x.dtype != dtype or (num_columns > 1 and x.stride(1) != 1):
        raise ValueError(
            f"expected {num_rows} rows of {num_columns} {dtype}, got {tuple(x.shape)} of {x.dtype}"
        )
    return x.data_ptr()


def array_ptr(x: Tensor, length: int, dtype: torch.dtype = torch.int64) -> int:
    """Returns a one-dimensional tensor's address, after checking its length, its type and contiguity."""
    if x.shape != (length,) or x.dtype != dtype or not x.is_contiguous():
        raise ValueError(f"expected {length} of {dtype}, got {tuple(x.shape)} of {x.dtype}")
    return x.data_ptr()


@functools.cache
def scalar(value: float) -> Tensor:
    """Returns a float32 tensor that holds `value` and is never freed, so that operands can point at it."""
    return torch.tensor([value], dtype=torch.float32)


def paged_state_operands(state: PagedState, attn_metadata: AttentionMetadata, size: int) -> dict[str, int]:
    """Returns the fields that `CausalConv1d` and `DeltaRule` have in common, for `size` floats of state."""
    num_tokens = len(attn_metadata.seq_indices)
    block_tables = attn_metadata.block_tables
    num_seqs, max_num_blocks = block_tables.shape
    block_floats = state.blocks.shape[1]
    if state.offset + size > max_num_blocks * block_floats:
        raise ValueError(f"{max_num_blocks} blocks cannot hold a state of {state.offset + size} floats")
    return {
        "num_tokens": num_tokens,
        "tokens_per_task": max(cdiv(num_tokens, delta_net.MAX_TOKEN_RANGES), 1),
        "seq_indices": array_ptr(attn_metadata.seq_indices, num_tokens),
        "kv_lens": array_ptr(attn_metadata.kv_lens, num_tokens),
        "block_tables": matrix_ptr(block_tables, num_seqs, max_num_blocks, torch.int64),
        "block_table_stride": block_tables.stride(0),
        "blocks": array_ptr(state.blocks.view(-1), state.blocks.numel(), torch.float32),
        "block_floats": block_floats,
        "state_offset": state.offset,
    }
