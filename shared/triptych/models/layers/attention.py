"""Self-attention over the paged KV cache.

Here, in `mla` and in `cross_attention`, `forward` takes normalized hidden states `x` of [num_tokens,
hidden_size], and writes its projected output to `out`, or adds it there if `add` is set.
"""

import torch
from torch import Tensor

from triptych.kernels.interface import Linear
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import AttentionSpec


class Attention:
    """Multi-head or grouped-query self-attention. Tensor-parallel ranks split its heads."""

    def __init__(
        self,
        loader: WeightLoader,
        spec: AttentionSpec,
        hidden_size: int,
        cache: CacheLocation,
        rope_index: int | None,
    ) -> None:
        loader = loader.child(spec.name)
        self._kernels = loader.kernels
        self._spec = spec
        self._cache = cache
        self._rope_index = rope_index
        self._has_own_kv = spec.kv_source_layer is None

        self.qkv_proj = _load_qkv_proj(loader, spec, hidden_size)
        q_size = spec.num_heads * spec.head_dim
        self.o_proj = loader.linear({spec.output_name: hidden_size}, q_size, parallel="row")
        num_local_kv_heads = max(spec.num_kv_heads // loader.tp_group.size, 1)
        self._q_size = int(q_size // loader.tp_group.size)
        self._k_size = int(num_local_kv_heads * spec.head_dim) if self._has_own_kv else 0

        self._q_norm = self._k_norm = self._v_norm = None
        if spec.qk_norms:
            self._q_norm = loader.norm(spec.qk_norms[0], spec.head_dim)
        if spec.qk_norms and self._has_own_kv:
            self._k_norm = loader.norm(spec.qk_norms[1], spec.head_dim)
        if spec.v_norm and self._has_own_kv:
            self._v_norm = loader.norm(spec.v_norm, spec.head_dim)

    def forward(self, x: Tensor, batch: ForwardBatch, workspace: Workspace, out: Tensor, add: bool) -> None:
        queries = self.project_qkv(x, batch, workspace)
        self.attend(queries, batch, workspace, out, add)

    def project_qkv(self, x: Tensor, batch: ForwardBatch, workspace: Workspace) -> Tensor:
        """Caches the tokens' keys and values, and returns their queries, which lie in the workspace."""
        kernels = self._kernels
        qkv = workspace.get("qkv", len(x), self.qkv_proj.out_features)
        kernels.linear(x, self.qkv_proj, qkv)
        queries_and_keys = qkv[:, : self._q_size + self._k_size]
        queries, keys = queries_and_keys.split_with_sizes([self._q_size, self._k_size], dim=1)
        values = self._values(qkv, keys, workspace)
        if self._q_norm:
            kernels.norm(queries, self._q_norm, queries)
        if self._k_norm:
            kernels.norm(keys, self._k_norm, keys)
        if self._rope_index is not None:
            kernels.rotary_embedding(
                queries_and_keys,
                batch.positions,
                batch.rope_tables[self._rope_index],
                int(self._spec.head_dim),
                is_neox_style=self._spec.is_neox_style,
            )
        if self._has_own_kv:
            kv_cache = batch.kv_caches[self._cache.layer]
            kernels.write_kv_cache(keys, values, batch.slot_mappings[self._cache.group], kv_cache)
        return queries

    def attend(
        self, queries: Tensor, batch: ForwardBatch, workspace: Workspace, out: Tensor, add: bool
    ) -> None:
        """Attends to the cache with [num_tokens, num_heads * head_dim] queries, and projects the result.

        An output gate is read from the workspace, where the last `project_qkv` left it.
        """
        kv_cache = batch.kv_caches[self._cache.layer]
        attn_output = workspace.get("attn_output", len(queries), self._q_size)
        attn_metadata = batch.attn_metadata[self._cache.group]
        self._kernels.attention(queries, kv_cache, attn_metadata, attn_output, scale=self._spec.scale)
        if self._spec.has_output_gate:
            qkv = workspace.get("qkv", len(queries), self.qkv_proj.out_features)
            self._kernels.sigmoid_gate(attn_output, qkv[:, -self._q_size :], attn_output)
        self._kernels.linear(attn_output, self.o_proj, out, add=add)

    def _values(self, qkv: Tensor, keys: Tensor, workspace: Workspace) -> Tensor:
        """Returns the values after their norm. Call it before the keys are normalized or rotated."""
        if self._spec.has_keys_as_values:
            projected = keys
            values = workspace.get("values", *keys.shape)
        else:
            projected = values = qkv.narrow(1, self._q_size + self._k_size, self._k_size)
        if self._v_norm:
            self._kernels.norm(projected, self._v_norm, values)
        return values


def _load_qkv_proj(loader: WeightLoader, spec: AttentionSpec, hidden_size: int) -> Linear:
    """Loads one layer whose outputs are queries, keys, values and output gates, or those that it has."""
    q_name, *kv_names = spec.qkv_names
    q_size = spec.num_heads * spec.head_dim
    kv_size = spec.num_kv_heads * spec.head_dim
    if spec.kv_source_layer is not None:
        kv_names = []
    elif spec.has_keys_as_values:
        kv_names = kv_names[:1]
    elif not kv_names:
        q_size += 2 * kv_size
    widths = {q_name: 2 * q_size if spec.has_output_gate else q_size} | dict.fromkeys(kv_names, kv_size)
    if not spec.has_output_gate:
        return loader.linear(widths, hidden_size, parallel="column", unit=spec.head_dim)

    weights = [
        loader.weight(name, width, hidden_size, "column", spec.head_dim) for name, width in widths.items()
    ]
    bias = loader.bias(widths, "column", spec.head_dim)
    if loader.reader.is_dry_run:
        return loader.pack(weights, bias)
    q_weight, *kv_weights = weights
    num_q_rows = q_weight.shape[0]
    rows_by_head = torch.arange(num_q_rows).view(-1, 2, int(spec.head_dim))
    query_rows = rows_by_head[:, 0].flatten()
    gate_rows = rows_by_head[:, 1].flatten()
    if bias is not None:
        bias = torch.cat([bias[query_rows], bias[num_q_rows:], bias[gate_rows]])
    return loader.pack([q_weight[query_rows], *kv_weights, q_weight[gate_rows]], bias)
