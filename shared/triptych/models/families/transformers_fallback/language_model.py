"""A transformers language model behind the interface of ours, attending to the paged KV cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych.kernels.interface import Kernels
from triptych.kernels.transfer import to_device
from triptych.models.families.transformers_fallback.model import (
    UNMASKED_ATTENTION,
    Model,
    attending_with,
    set_attention,
)
from triptych.models.families.transformers_fallback.modules import materialize
from triptych.models.families.transformers_fallback.weights import CheckpointSource
from triptych.models.family import Family
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch
from triptych.models.layers.kv_cache import cache_locations
from triptych.models.layers.language_model import LanguageModel
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.rotary import MRotaryEmbedding

_HEAD_BATCH_SIZE = 32
"""The rows of logits that are computed at a time, since scaling and capping them makes copies."""


class MRopePositions(MRotaryEmbedding):
    """Keeps a step's M-RoPE positions as they are, since the model computes its own cosines and sines."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.step_table = torch.zeros(max_tokens, 3, dtype=torch.int64, device=device)

    def set_positions(self, positions: Tensor) -> None:
        self.step_table[: positions.shape[1]] = to_device(positions, self.step_table.device).T


class TransformersLanguageModel(LanguageModel):
    """Runs a step's tokens through transformers' layers as one sequence, in which only attention mixes them.

    Layer i of the spec is the model's i-th call of its attention function.
    """

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        self.spec = family.language_model
        self.kernels = loader.kernels
        self.vocab_size = self.spec.vocab_size
        self.hidden_size = self.spec.hidden_size
        self.kv_cache_layout = family.kv_cache_layout(loader.tp_group.size)
        self.has_head = loader.tp_group.is_first_rank
        self.rope_tables = []

        self.model = Model(family.checkpoint, self.kernels.dtype)
        materialize(self.model, CheckpointSource(self.model, loader), self._is_on_this_rank)
        set_attention(self.model.decoder, UNMASKED_ATTENTION)
        self.mrope = MRopePositions(max_tokens, self.kernels.device) if self.model.has_mrope else None
        locations = cache_locations(self.kv_cache_layout)
        self._cache_locations = [locations[index] for index in range(len(self.spec.layers))]

    def embed_tokens(self, token_ids: Tensor, positions: Tensor, out: Tensor) -> None:
        out.copy_(self.model.embed(token_ids))

    def forward(self, hidden_states: Tensor, batch: ForwardBatch) -> None:
        self.kernels.call_eagerly(lambda: self._run_layers(hidden_states, batch))

    def apply_final_norm(self, hidden_states: Tensor, out: Tensor) -> None:
        # transformers' decoder has applied it.
        out.copy_(hidden_states)

    def compute_logits(self, hidden_states: Tensor, logits: Tensor) -> None:
        def run_head() -> None:
            for start in range(0, len(logits), _HEAD_BATCH_SIZE):
                rows = slice(start, start + _HEAD_BATCH_SIZE)
                logits[rows] = self.model.compute_logits(hidden_states[rows])

        self.kernels.call_eagerly(run_head)

    def _is_on_this_rank(self, name: str) -> bool:
        if self.has_head:
            return not self.model.is_in_tower(name)
        return self.model.is_in_decoder(name) and not f"{name}.".startswith(f"{self.model.embedding_name}.")

    def _run_layers(self, hidden_states: Tensor, batch: ForwardBatch) -> None:
        positions = self.mrope.step_table[: len(hidden_states)].T if self.mrope else batch.positions
        attention = _PagedAttention(self.kernels, batch.prepared(self.kernels), iter(self._cache_locations))
        with attending_with(attention):
            hidden_states.copy_(self.model.decode(hidden_states.contiguous(), positions))


class _PagedAttention:
    """The attention function of one forward pass. Each call is the next layer's."""

    def __init__(self, kernels: Kernels, batch: ForwardBatch, locations: Iterator[CacheLocation]) -> None:
        self._kernels = kernels
        self._batch = batch
        self._locations = locations

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        scaling: float | None = None,
        **_: Any,
    ) -> Tensor:
        location = next(self._locations)
        kv_cache = self._batch.kv_caches[location.layer]
        num_heads, num_tokens, head_dim = query.shape[1:]
        value_dim = value.shape[-1]
        if value_dim < head_dim:
            # Latent attention expands to values that are narrower than its keys, and the cache has one size.
            value = functional.pad(value, (0, head_dim - value_dim))
        queries, keys, values = (to_rows(each, self._kernels.dtype) for each in (query, key, value))
        self._kernels.write_kv_cache(keys, values, self._batch.slot_mappings[location.group], kv_cache)
        out = torch.empty_like(queries)
        self._kernels.attention(
            queries, kv_cache, self._batch.attn_metadata[location.group], out, scale=scaling
        )
        return out.view(1, num_tokens, num_heads, head_dim)[..., :value_dim].contiguous()


def to_rows(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns transformers' [batch, heads, tokens, head_dim] into [batch * tokens, heads * head_dim]."""
    return heads.transpose(1, 2).flatten(2).flatten(0, 1).to(dtype).contiguous()
