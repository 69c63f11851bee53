"""The fixed buffers that describe a step to the model."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from triptych.models.layers.workspace import Placement

from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.plan import Chunk
from triptych.kernels.interface import AttentionMetadata
from triptych.kernels.transfer import CpuGpuBuffer, to_device
from triptych.models.layers.language_model import LanguageModel


class Batch:
    """Written through numpy, whose small assignments cost a tenth of torch's, and read as tensors."""

    def __init__(self, capacity: Capacity, model: LanguageModel) -> None:
        rows, requests, self._block_size = capacity.step_tokens, capacity.step_requests, capacity.block_size
        self._device, self._sequence_count = model.kernels.device, 1
        self._columns = CpuGpuBuffer(self._device, 6, rows)
        self._tokens, self._positions, self._slots, self._sequences, self._lengths, self._sampled = (
            self._columns.np
        )
        self._tables = CpuGpuBuffer(self._device, requests, min(capacity.most_blocks, capacity.blocks))
        self._passed, self._window = np.zeros(requests, np.int64), capacity.window
        self._cross_tables = CpuGpuBuffer(self._device, requests, capacity.cross_blocks)
        self._cross_length, self._has_own_angles = model.cache_spec.cross_length, bool(model.picture_rotary)

    def load(self, chunks: list[Chunk]) -> tuple[int, int]:
        """Returns the number of rows, and of rows that sample."""
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        sampled = []
        for sequence, chunk in enumerate(chunks):
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.end)
            sequences += [sequence] * len(chunk.tokens)
            self._tables.np[sequence, : len(chunk.blocks)] = chunk.blocks
            self._passed[sequence] = chunk.passed
            if chunk.cross_blocks:
                self._cross_tables.np[sequence] = chunk.cross_blocks
            if chunk.samples:
                sampled.append(len(tokens) - 1)
        rows, self._sequence_count = len(tokens), len(chunks)
        self._tokens[:rows], self._positions[:rows], self._sequences[:rows] = tokens, positions, sequences
        self._sampled[: len(sampled)] = sampled
        in_table = self._positions[:rows] - self._passed[self._sequences[:rows]]
        self._lengths[:rows] = in_table + 1
        blocks, offsets = np.divmod(in_table, self._block_size)
        self._slots[:rows] = self._tables.np[self._sequences[:rows], blocks] * self._block_size + offsets
        return rows, len(sampled)

    def send(self, rows: int, padded: int) -> None:
        """The rows up to `padded` see one position and store nothing."""
        if padded > rows:
            self._columns.np[:, rows:padded] = 0
            self._slots[rows:padded], self._lengths[rows:padded] = -1, 1
        self._columns.copy_to_gpu()
        self._tables.copy_to_gpu(self._sequence_count)
        if self._cross_length:
            self._cross_tables.copy_to_gpu(self._sequence_count)

    def tokens(self, rows: int) -> Tensor:
        return self._columns.gpu[0, :rows]

    def positions(self, rows: int) -> Tensor:
        return self._columns.gpu[1, :rows]

    def sampled_rows(self, count: int) -> Tensor:
        return self._columns.gpu[5, :count]

    def placement(self, rows: int, one_each: bool) -> Placement:
        _, positions, slots, sequences, lengths, _ = self._columns.gpu[:, :rows]
        attn_metadata = AttentionMetadata(
            sequences, lengths, self._tables.gpu, self._window, max_query_len=int(one_each)
        )
        cross = None
        if self._cross_length:
            whole = torch.full_like(lengths, self._cross_length)
            cross = replace(
                attn_metadata, kv_lens=whole, block_tables=self._cross_tables.gpu, is_causal=False
            )
        if self._has_own_angles:
            positions = torch.arange(rows, device=self._device)
        return Placement(positions, slots, attn_metadata, cross)

    def cross_slots(self, blocks: list[int]) -> Tensor:
        slots = torch.tensor(blocks)[:, None] * self._block_size + torch.arange(self._block_size)
        return to_device(slots.flatten()[: self._cross_length], self._device)
