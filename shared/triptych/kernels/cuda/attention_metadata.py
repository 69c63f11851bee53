"""Attention metadata in the forms that GPU kernels take, derived so that no decode step waits for it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import AttentionMetadata
from triptych.kernels.transfer import to_device

_MAX_RECURRENT_BATCH_SIZE = 16
"""The most sequences whose recurrent states are copied out of the cache at once, at megabytes each."""


class VarlenInputs(NamedTuple):
    """The int32 arguments of `flash_attn_varlen_func`, for the sequences in batch order."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    block_table: Tensor


class DecodeInputs(NamedTuple):
    """The int32 arguments of `flash_attn_with_kvcache`, for a batch with one token for each sequence."""

    cache_seqlens: Tensor
    block_table: Tensor


@dataclass(frozen=True)
class CudaAttentionMetadata(AttentionMetadata):
    """`AttentionMetadata` for one forward pass, with derived tensors that are computed on first use."""

    @cached_property
    def query_lens(self) -> Tensor:
        """The number of tokens of each sequence, in batch order.

        The host does not know how many sequences the batch has, so the tensor may end with zeros.
        """
        seq_indices = self.seq_indices
        starts_new_sequence = seq_indices[1:] != seq_indices[:-1]
        batch_indices = functional.pad(starts_new_sequence.cumsum(0), (1, 0))
        max_num_seqs = min(len(seq_indices), len(self.block_tables))
        query_lens = seq_indices.new_zeros(max_num_seqs)
        return query_lens.scatter_add_(0, batch_indices, torch.ones_like(seq_indices))

    @cached_property
    def varlen_inputs(self) -> VarlenInputs:
        last_tokens = self.query_lens.cumsum(0) - 1
        seq_lens = self.kv_lens[last_tokens] * (self.query_lens > 0)
        return VarlenInputs(
            cu_seqlens_q=_cumulative_lengths(self.query_lens),
            cu_seqlens_k=_cumulative_lengths(seq_lens),
            block_table=self.block_tables[self.seq_indices[last_tokens]].int(),
        )

    @cached_property
    def decode_inputs(self) -> DecodeInputs:
        block_table = self.block_tables[self.seq_indices]
        return DecodeInputs(cache_seqlens=self.kv_lens.int(), block_table=block_table.int())

    @cached_property
    def equal_length_batches(self) -> list[Tensor]:
        """The batch's token indices as [num_seqs, length] tensors, each of sequences with one length.

        Unless each sequence has one token, this waits for the device.
        """
        device = self.seq_indices.device
        if self.max_query_len == 1:
            tokens = torch.arange(len(self.seq_indices), device=device)[:, None]
            # A padding token names a real sequence's blocks. As a copy of its batch's first token, it only
            # writes what that token writes.
            return [
                torch.where(self.kv_lens[batch] == 0, batch[:1], batch)
                for batch in tokens.split(_MAX_RECURRENT_BATCH_SIZE)
            ]
        query_lens = self.query_lens.cpu()
        starts = query_lens.cumsum(0) - query_lens
        batches: list[Tensor] = []
        for length in set(query_lens.tolist()) - {0}:
            tokens = starts[query_lens == length, None] + torch.arange(length)
            batches += to_device(tokens, device).split(_MAX_RECURRENT_BATCH_SIZE)
        return batches


def _cumulative_lengths(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.cumsum(0), (1, 0)).int()
