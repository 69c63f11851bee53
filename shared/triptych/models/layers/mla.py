"""Multi-head latent attention (MLA), which caches one compressed vector for all of a token's heads."""

import torch
from torch import Tensor

from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import MLASpec

_LATENT_NORM_EPS = 1e-6


class MLAttention:
    """Multi-head latent attention with absorbed weights, so keys and values are never materialized.

    Each head's query is projected into the latent space, attends to the cached latents, and its result is
    projected back.
    """

    def __init__(
        self, loader: WeightLoader, spec: MLASpec, hidden_size: int, cache: CacheLocation, rope_index: int
    ) -> None:
        loader = loader.child(spec.name)
        self._kernels = loader.kernels
        self._spec = spec
        self._cache = cache
        self._rope_index = rope_index
        self._num_heads = spec.num_heads // loader.tp_group.size
        rank = spec.kv_lora_rank
        nope_dim = spec.qk_nope_head_dim
        qk_head_dim = nope_dim + spec.qk_rope_head_dim

        q_weight = loader.weight("q_proj", spec.num_heads * qk_head_dim, hidden_size, "column")
        kv_weight = loader.weight("kv_a_proj_with_mqa", rank + spec.qk_rope_head_dim, hidden_size)
        weights = [q_weight, kv_weight]
        if not loader.reader.is_dry_run:
            # The checkpoint rotates adjacent pairs, and the kernels rotate halves.
            rope_order = torch.arange(spec.qk_rope_head_dim).view(-1, 2).T.flatten()
            head_starts = torch.arange(self._num_heads)[:, None] * int(qk_head_dim)
            # The rotary parts come last and together, so that one call rotates them all.
            weights = [
                q_weight[(head_starts + torch.arange(nope_dim)).flatten()],
                kv_weight[:rank],
                kv_weight[rank + rope_order],
                q_weight[(head_starts + nope_dim + rope_order).flatten()],
            ]
        self.qkv_proj = loader.pack(weights)
        self._latent_norm = loader.rms_norm("kv_a_layernorm", rank, _LATENT_NORM_EPS)

        kv_b_weight = loader.weight(
            "kv_b_proj", spec.num_heads * (nope_dim + spec.v_head_dim), rank, "column"
        )
        head_weights = kv_b_weight.float().chunk(self._num_heads)
        to_latent = [loader.unquantized.pack([weight[:nope_dim].T]) for weight in head_weights]
        from_latent = [loader.unquantized.pack([weight[nope_dim:]]) for weight in head_weights]
        self._to_latent = loader.kernels.group_experts(to_latent)
        self._from_latent = loader.kernels.group_experts(from_latent)
        self.o_proj = loader.linear({"o_proj": hidden_size}, spec.num_heads * spec.v_head_dim, parallel="row")

    def forward(self, x: Tensor, batch: ForwardBatch, workspace: Workspace, out: Tensor, add: bool) -> None:
        kernels = self._kernels
        spec = self._spec
        num_heads = self._num_heads
        num_tokens = len(x)
        rank = spec.kv_lora_rank
        key_size = rank + spec.qk_rope_head_dim
        q_nope_size = num_heads * spec.qk_nope_head_dim
        kv_cache = batch.kv_caches[self._cache.layer]

        qkv = workspace.get("qkv", num_tokens, self.qkv_proj.out_features)
        kernels.linear(x, self.qkv_proj, qkv)
        q_nope, key, q_rope = qkv.split_with_sizes(
            [q_nope_size, key_size, num_heads * spec.qk_rope_head_dim], 1
        )
        kernels.norm(key[:, :rank], self._latent_norm, key[:, :rank])
        rope_table = batch.rope_tables[self._rope_index]
        kernels.rotary_embedding(qkv[:, q_nope_size + rank :], batch.positions, rope_table)
        kernels.write_kv_cache(key, None, batch.slot_mappings[self._cache.group], kv_cache)

        queries = workspace.get("latent_queries", num_tokens, num_heads * key_size)
        kernels.project_heads(
            self._by_head(q_nope), self._to_latent, self._by_head(queries), self._by_head(q_rope)
        )

        latent_output = workspace.get("latent_output", num_tokens, num_heads * rank)
        scale = spec.score_factor * (spec.qk_nope_head_dim + spec.qk_rope_head_dim) ** -0.5
        attn_metadata = batch.attn_metadata[self._cache.group]
        kernels.attention(queries, kv_cache, attn_metadata, latent_output, scale=scale)

        attn_output = workspace.get("attn_output", num_tokens, num_heads * spec.v_head_dim)
        kernels.project_heads(self._by_head(latent_output), self._from_latent, self._by_head(attn_output))
        kernels.linear(attn_output, self.o_proj, out, add=add)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(len(x), int(self._num_heads), -1)
