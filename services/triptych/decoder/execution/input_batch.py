"""The persistent buffers that describe a step's tokens to the model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych.core.kv_cache_spec import (
    CrossAttentionGroup,
    KVCacheGroup,
    RecurrentStateGroup,
    SlidingWindowGroup,
    cdiv,
)
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.kv_cache_manager import BlockTable
from triptych.decoder.scheduling.output import ScheduledRequest
from triptych.decoder.scheduling.request import OutputKind
from triptych.kernels.interface import AttentionMetadata
from triptych.kernels.transfer import CpuGpuBuffer, to_device

# The rows of the per-token buffers. Each is one tensor, so that one copy takes it to a GPU.
_TOKEN_IDS, _POSITIONS, _SEQ_INDICES, _LOGITS_INDICES = range(4)
_SLOT_MAPPING, _KV_LENS, _KV_STARTS = range(3)

_PADDING_SLOT = -1


class StepBounds(NamedTuple):
    """Upper bounds on a step's sizes. A GPU's attention plans its launches from them, so tight ones pay."""

    num_seqs: int
    max_query_len: int
    max_seq_len: int

    @classmethod
    def of(cls, chunks: Sequence[ScheduledRequest]) -> "StepBounds":
        return cls(
            num_seqs=len(chunks),
            max_query_len=max(len(chunk.token_ids) for chunk in chunks),
            max_seq_len=max(chunk.end for chunk in chunks),
        )


class InputBatch:
    """A step's tokens, packed request after request, in buffers whose addresses never change.

    The buffers are written through numpy, whose small assignments cost a tenth of torch's.
    """

    def __init__(self, config: SchedulerConfig, device: torch.device) -> None:
        self.num_tokens = 0
        self.num_seqs = 0
        self.num_logits = 0
        """The number of tokens whose logits are needed for sampling."""
        self.has_bidirectional_spans = False
        self.groups = [GroupInputs(group, config, device) for group in config.kv_cache_groups]
        self._buffer = CpuGpuBuffer(device, 4, config.max_step_tokens)

    def fill(self, chunks: Sequence[ScheduledRequest]) -> None:
        """Writes a step into the buffers' CPU side."""
        token_ids: list[int] = []
        positions: list[int] = []
        seq_indices: list[int] = []
        logits_indices: list[int] = []
        for seq_index, chunk in enumerate(chunks):
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.end)
            seq_indices += [seq_index] * len(chunk.token_ids)
            # The positions that are sampled are always a chunk's last.
            num_sampled = len(chunk.outputs.get(OutputKind.SAMPLE, ()))
            logits_indices += range(len(token_ids) - num_sampled, len(token_ids))
        self.num_tokens = len(token_ids)
        self.num_seqs = len(chunks)
        self.num_logits = len(logits_indices)
        self.has_bidirectional_spans = any(chunk.bidirectional_spans for chunk in chunks)

        buffer = self._buffer.np[:, : self.num_tokens]
        buffer[_TOKEN_IDS] = token_ids
        buffer[_POSITIONS] = positions
        buffer[_SEQ_INDICES] = seq_indices
        buffer[_LOGITS_INDICES, : self.num_logits] = logits_indices
        bidirectional_ends = _attention_ends(chunks) if self.has_bidirectional_spans else None
        for group_index, group in enumerate(self.groups):
            block_tables = [chunk.block_tables[group_index] for chunk in chunks]
            group.fill(block_tables, buffer[_SEQ_INDICES], buffer[_POSITIONS], bidirectional_ends)

    def copy_to_gpu(self, padded_num_tokens: int) -> None:
        """Pads the step to the size of a CUDA graph, and sends it to the device."""
        padding = slice(self.num_tokens, padded_num_tokens)
        if padded_num_tokens > self.num_tokens:
            self._buffer.np[:, padding] = 0
        self._buffer.copy_to_gpu()
        for group in self.groups:
            group.copy_to_gpu(max(self.num_seqs, 1), padding)

    def token_ids(self, num_tokens: int) -> Tensor:
        return self._buffer.gpu[_TOKEN_IDS, :num_tokens]

    def positions(self, num_tokens: int) -> Tensor:
        return self._buffer.gpu[_POSITIONS, :num_tokens]

    def seq_indices(self, num_tokens: int) -> Tensor:
        """For each token, the index of its request in the step."""
        return self._buffer.gpu[_SEQ_INDICES, :num_tokens]

    def logits_indices(self, num_logits: int) -> Tensor:
        """The indices in the batch of the tokens whose logits are needed."""
        return self._buffer.gpu[_LOGITS_INDICES, :num_logits]


class GroupInputs:
    """One cache group's block tables, slot mapping and attention ranges for a step."""

    def __init__(self, group: KVCacheGroup, config: SchedulerConfig, device: torch.device) -> None:
        self._block_size = config.block_size
        self._device = device
        self._sliding_window = group.sliding_window if isinstance(group, SlidingWindowGroup) else 0
        self._num_encoder_tokens = group.num_encoder_tokens if isinstance(group, CrossAttentionGroup) else 0
        self._is_recurrent = isinstance(group, RecurrentStateGroup)
        max_blocks = group.num_blocks_needed(config.max_model_len, config.block_size, config.max_step_tokens)
        self._block_tables = CpuGpuBuffer(device, config.max_num_seqs, min(max_blocks, config.num_blocks))
        self._buffer = CpuGpuBuffer(device, 3, config.max_step_tokens)

    def fill(
        self,
        block_tables: Sequence[BlockTable],
        seq_indices: np.ndarray,
        positions: np.ndarray,
        bidirectional_ends: np.ndarray | None,
    ) -> None:
        """Writes the group's inputs from each request's block table and each token's request and position.

        `bidirectional_ends` is the result of `_attention_ends`, in a step that has bidirectional spans.
        """
        for seq_index, table in enumerate(block_tables):
            self._block_tables.np[seq_index, : len(table.block_ids)] = table.block_ids
        buffer = self._buffer.np[:, : len(positions)]
        if self._num_encoder_tokens:
            buffer[_KV_LENS] = self._num_encoder_tokens
            return
        if self._is_recurrent:
            buffer[_KV_LENS] = positions + 1
            return

        # The kernels count positions from the start of the block table, after any evicted blocks.
        num_evicted = np.array([table.num_evicted_tokens for table in block_tables])[seq_indices]
        table_positions = positions - num_evicted
        block_indices, offsets = np.divmod(table_positions, self._block_size)
        buffer[_SLOT_MAPPING] = self._block_tables.np[seq_indices, block_indices] * self._block_size + offsets
        if bidirectional_ends is None:
            buffer[_KV_LENS] = table_positions + 1
            return
        buffer[_KV_LENS] = bidirectional_ends - num_evicted
        # A window starts relative to the token itself, even where the token also attends to later ones.
        window_starts = np.maximum(table_positions + 1 - self._sliding_window, 0)
        buffer[_KV_STARTS] = window_starts if self._sliding_window else 0

    def copy_to_gpu(self, num_seqs: int, padding: slice) -> None:
        """Sends the inputs to the device.

        The `padding` tokens store nothing and attend to one position. A kv_len of 0 keeps them from a state.
        """
        if padding.stop > padding.start:
            self._buffer.np[_SLOT_MAPPING, padding] = _PADDING_SLOT
            self._buffer.np[_KV_LENS, padding] = 0 if self._is_recurrent else self._num_encoder_tokens or 1
        self._buffer.copy_to_gpu()
        self._block_tables.copy_to_gpu(num_seqs)

    def slot_mapping(self, num_tokens: int) -> Tensor:
        return self._buffer.gpu[_SLOT_MAPPING, :num_tokens]

    def attn_metadata(
        self, seq_indices: Tensor, is_decode: bool, has_bidirectional_spans: bool, bounds: StepBounds | None
    ) -> AttentionMetadata:
        """Returns metadata that views the buffers. `is_decode` says that each request has one token."""
        num_tokens = len(seq_indices)
        is_self_attention = not self._num_encoder_tokens
        has_kv_starts = has_bidirectional_spans and is_self_attention and not self._is_recurrent
        block_tables = self._block_tables.gpu
        max_query_len = 1 if is_decode else 0
        if bounds:
            block_tables = block_tables[: bounds.num_seqs]
            max_query_len = bounds.max_query_len
        if bounds and is_self_attention and not self._is_recurrent:
            block_tables = block_tables[:, : cdiv(bounds.max_seq_len, self._block_size)]
        return AttentionMetadata(
            seq_indices=seq_indices,
            kv_lens=self._buffer.gpu[_KV_LENS, :num_tokens],
            block_tables=block_tables,
            sliding_window=self._sliding_window,
            is_causal=is_self_attention,
            max_query_len=max_query_len,
            kv_starts=self._buffer.gpu[_KV_STARTS, :num_tokens] if has_kv_starts else None,
        )

    def encoder_slot_mapping(self, table: BlockTable) -> Tensor:
        """Returns the [num_encoder_tokens] slots of one request in a cross-attention group."""
        slots = torch.tensor(table.block_ids)[:, None] * self._block_size + torch.arange(self._block_size)
        return to_device(slots.flatten()[: self._num_encoder_tokens], self._device)


def _attention_ends(chunks: Sequence[ScheduledRequest]) -> np.ndarray:
    """For each token, the position after the last that it attends to: its own, or its span's last."""
    ends_by_chunk = []
    for chunk in chunks:
        ends = np.arange(chunk.start, chunk.end) + 1
        for span in chunk.bidirectional_spans:
            ends[span.start - chunk.start : span.stop - chunk.start] = span.stop
        ends_by_chunk.append(ends)
    return np.concatenate(ends_by_chunk)
