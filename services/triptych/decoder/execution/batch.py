"""The fixed buffers that describe a step to the model."""

import numpy as np
import torch
from torch import Tensor

from triptych.decoder.scheduling.plan import Chunk
from triptych.decoder.scheduling.scheduler import Capacity
from triptych.kernels.interface import Visibility
from triptych.models.language_model import LanguageModel
from triptych.models.workspace import Placement


class Batch:
    """Written through numpy, whose small assignments cost a tenth of torch's, and read as tensors."""

    def __init__(self, capacity: Capacity, model: LanguageModel) -> None:
        rows, requests, self._block_size = capacity.step_tokens, capacity.step_requests, capacity.block_size
        columns = np.zeros((6, rows), np.int64)
        self._tokens, self._positions, self._slots, self._sequences, self._lengths, self._sampled = columns
        self._tables = np.zeros((requests, min(capacity.most_blocks, capacity.blocks)), np.int64)
        self._passed, self._window = np.zeros(requests, np.int64), capacity.window
        self._cross_tables = np.zeros((requests, capacity.cross_blocks), np.int64)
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
            self._tables[sequence, : len(chunk.blocks)] = chunk.blocks
            self._passed[sequence] = chunk.passed
            if chunk.cross_blocks:
                self._cross_tables[sequence] = chunk.cross_blocks
            if chunk.samples:
                sampled.append(len(tokens) - 1)
        rows = len(tokens)
        self._tokens[:rows], self._positions[:rows], self._sequences[:rows] = tokens, positions, sequences
        self._sampled[: len(sampled)] = sampled
        in_table = self._positions[:rows] - self._passed[self._sequences[:rows]]
        self._lengths[:rows] = in_table + 1
        blocks, offsets = np.divmod(in_table, self._block_size)
        self._slots[:rows] = self._tables[self._sequences[:rows], blocks] * self._block_size + offsets
        return rows, len(sampled)

    def tokens(self, rows: int) -> Tensor:
        return torch.from_numpy(self._tokens[:rows])

    def positions(self, rows: int) -> Tensor:
        return torch.from_numpy(self._positions[:rows])

    def sampled_rows(self, count: int) -> Tensor:
        return torch.from_numpy(self._sampled[:count])

    def placement(self, rows: int) -> Placement:
        positions, slots, sequences, lengths = (
            torch.from_numpy(column[:rows])
            for column in (self._positions, self._slots, self._sequences, self._lengths)
        )
        cross = None
        if self._cross_length:
            cross = Visibility(
                sequences, torch.full((rows,), self._cross_length), torch.from_numpy(self._cross_tables)
            )
        visible = Visibility(sequences, lengths, torch.from_numpy(self._tables), self._window)
        return Placement(torch.arange(rows) if self._has_own_angles else positions, slots, visible, cross)

    def cross_slots(self, blocks: list[int]) -> Tensor:
        slots = torch.tensor(blocks)[:, None] * self._block_size + torch.arange(self._block_size)
        return slots.flatten()[: self._cross_length]
