"""A stack between token embeddings and logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.core.cache_spec import CacheSpec
from triptych.kernels.interface import LayerCache, Linear, Norm
from triptych.models.stack import Stack


class LanguageModel:
    def __init__(
        self,
        stack: Stack,
        token_table: Tensor,
        final_norm: Norm,
        head: Linear,
        position_table: Tensor | None = None,
        cross_length: int = 0,
        window: int = 0,
    ) -> None:
        self.stack, self.kernels = stack, stack.kernels
        self.vocab_size, self.hidden_size = token_table.shape
        self.cache_spec = CacheSpec(
            len(stack.layers), stack.shape.kv_heads, stack.shape.head_size, cross_length, window
        )
        self._token_table, self._position_table = token_table, position_table
        self._final_norm, self._head = final_norm, head
        self._cross_buffer = self.kernels.allocate_rows(cross_length, 2 * stack.shape.kv_width)

    def embed(self, token_ids: Tensor, positions: Tensor, out: Tensor) -> None:
        out.copy_(self._token_table.index_select(0, token_ids))
        if self._position_table is not None:
            out.add_(self._position_table.index_select(0, positions))

    def fill_cross(self, encoded: Tensor, slots: Tensor, caches: Sequence[LayerCache]) -> None:
        """Stores every layer's cross-attention keys and values for one request."""
        keys, values = self._cross_buffer.chunk(2, dim=1)
        for layer, cache in zip(self.stack.layers, caches, strict=True):
            assert layer.cross
            self.kernels.linear(encoded, layer.cross.key_value, self._cross_buffer)
            self.kernels.write_cache(keys, values, slots, cache)

    def watched_keys(self, encoded: Tensor) -> Tensor:
        """[heads, encoder rows, head size], of the cross-attention heads that follow the audio."""
        keys = []
        for index in self.stack.cross_queries:
            cross = self.stack.layers[index].cross
            assert cross
            self.kernels.linear(encoded, cross.key_value, self._cross_buffer)
            keys.append(self._watched(index, self._cross_buffer))
        return torch.cat(keys)

    def watched_queries(self, rows: slice) -> Tensor:
        """[heads, rows, head size], from the last pass."""
        return torch.cat(
            [self._watched(index, each[rows]) for index, each in self.stack.cross_queries.items()]
        )

    def _watched(self, layer: int, rows: Tensor) -> Tensor:
        cross = self.stack.layers[layer].cross
        assert cross
        heads: Tensor = rows.unflatten(1, (-1, self.stack.shape.head_size))
        return heads[:, list(cross.watched_heads)].transpose(0, 1).float()

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Overwrites `hidden`."""
        self.kernels.norm(hidden, self._final_norm, hidden)
        self.kernels.linear(hidden, self._head, logits)
