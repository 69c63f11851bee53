"""A stack between token embeddings and logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.interface import LayerKVCache, Linear, Norm
from triptych.models.layers.rotary import PictureRotary
from triptych.models.layers.stack import Stack
from triptych.models.text_config import TextConfig


@dataclass(frozen=True)
class Ends:
    token_table: Tensor
    final_norm: Norm
    head: Linear
    position_table: Tensor | None = None


class LanguageModel:
    def __init__(
        self,
        text: TextConfig,
        stack: Stack,
        ends: Ends | None,
        cache_spec: KVCacheSpec,
        picture_rotary: PictureRotary | None = None,
    ) -> None:
        """Only the first rank has the ends."""
        self.stack, self.kernels, self._ends = stack, stack.kernels, ends
        self.vocab_size, self.hidden_size = int(text.vocab_size), int(text.hidden)
        self.cache_spec, self.picture_rotary, self.has_ends = cache_spec, picture_rotary, bool(ends)
        width = 2 * cache_spec.num_kv_heads * cache_spec.head_size
        self._cross_buffer = self.kernels.allocate_activations(cache_spec.cross_length, width)
        self._crosses = {index: layer.cross for index, layer in enumerate(stack.layers) if layer.cross}
        self._watched = {
            index: list(each.watched_heads) for index, each in self._crosses.items() if each.watched_heads
        }

    def embed(self, token_ids: Tensor, positions: Tensor, out: Tensor) -> None:
        assert self._ends
        out.copy_(self._ends.token_table.index_select(0, token_ids))
        if self._ends.position_table is not None:
            out.add_(self._ends.position_table.index_select(0, positions))

    def project(self, hidden: Tensor, logits: Tensor) -> None:
        """Overwrites `hidden`."""
        assert self._ends
        self.kernels.norm(hidden, self._ends.final_norm, hidden)
        self.kernels.linear(hidden, self._ends.head, logits)

    def fill_cross(self, encoded: Tensor, slots: Tensor, caches: Sequence[LayerKVCache]) -> None:
        """Stores every layer's cross-attention keys and values for one request."""
        keys, values = self._cross_buffer.chunk(2, dim=1)
        for cross, cache in zip(self._crosses.values(), caches, strict=True):
            self.kernels.linear(encoded, cross.key_value, self._cross_buffer)
            self.kernels.write_kv_cache(keys, values, slots, cache)

    def watched_keys(self, encoded: Tensor) -> Tensor:
        """[heads, encoder rows, head size], of the cross-attention heads that follow the audio."""
        keys = []
        for index in self._watched:
            self.kernels.linear(encoded, self._crosses[index].key_value, self._cross_buffer)
            keys.append(self._watched_heads(index, self._cross_buffer))
        return torch.cat(keys)

    def watched_queries(self, rows: slice) -> Tensor:
        """[heads, rows, head size], from the last pass."""
        return torch.cat(
            [
                self._watched_heads(each, self.stack.cross_queries(each, rows.stop)[rows])
                for each in self._watched
            ]
        )

    def _watched_heads(self, layer: int, rows: Tensor) -> Tensor:
        heads: Tensor = rows.unflatten(1, (-1, self.cache_spec.head_size))
        return heads[:, self._watched[layer]].transpose(0, 1).float().cpu()
