"""A stack between token embeddings and logits."""

from collections.abc import Sequence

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
    ) -> None:
        self.stack, self.kernels = stack, stack.kernels
        self.vocab_size, self.hidden_size = token_table.shape
        self.cache_spec = CacheSpec(
            len(stack.layers), stack.shape.kv_heads, stack.shape.head_size, cross_length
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

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Overwrites `hidden`."""
        self.kernels.norm(hidden, self._final_norm, hidden)
        self.kernels.linear(hidden, self._head, logits)
