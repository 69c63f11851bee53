"""A layer of Gemma 4's vision tower. Each projection has its own clipping bounds, so none can be fused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triptych.models.families.gemma4.clipped import ClippedLinear
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.mlp import MLP
from triptych.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec


def vision_layer_spec(config: Mapping[str, Any]) -> LayerSpec:
    """Describes a layer of the tower, from the vision config."""
    eps = config["rms_norm_eps"]
    names = [f"mlp.{name}_proj.linear" for name in ("gate", "up", "down")]
    return LayerSpec(
        mixer_norm=NormSpec("input_layernorm", eps),
        mixer=AttentionSpec(config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]),
        mlp_norm=NormSpec("pre_feedforward_layernorm", eps),
        mlp=MLPSpec(config["intermediate_size"], config["hidden_activation"], *names),
    )


class VisionLayer:
    """A `TowerLayer` with normalized queries, keys and values, and a norm before and after each sublayer."""

    def __init__(
        self, loader: WeightLoader, spec: LayerSpec, hidden_size: int, cache: CacheLocation, is_clipped: bool
    ) -> None:
        assert isinstance(spec.mixer, AttentionSpec)
        assert isinstance(spec.mlp, MLPSpec)
        eps = spec.mixer_norm.eps
        self._kernels = loader.kernels
        self._attention_norm = loader.norm(spec.mixer_norm, hidden_size)
        self._attention = _Attention(loader.child("self_attn"), spec.mixer, hidden_size, eps, is_clipped)
        self._post_attention_norm = loader.rms_norm("post_attention_layernorm", hidden_size, eps)
        self._mlp_norm = loader.norm(spec.mlp_norm, hidden_size)
        mlp_class = _ClippedMLP if is_clipped else MLP
        self._mlp: _ClippedMLP | MLP = mlp_class(loader, spec.mlp, hidden_size)
        self._post_mlp_norm = loader.rms_norm("post_feedforward_layernorm", hidden_size, eps)

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> None:
        queries = self.project_qkv(hidden_states, batch, workspace)
        self.forward_from_queries(hidden_states, queries, batch, workspace)

    def project_qkv(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> Tensor:
        normed = workspace.get("normed", *hidden_states.shape)
        self._kernels.norm(hidden_states, self._attention_norm, normed)
        return self._attention.project_qkv(normed, batch, workspace)

    def forward_from_queries(
        self, hidden_states: Tensor, queries: Tensor, batch: ForwardBatch, workspace: Workspace
    ) -> None:
        kernels = self._kernels
        normed = workspace.get("normed", *hidden_states.shape)
        output = workspace.get("sublayer_output", *hidden_states.shape)
        self._attention.attend(queries, batch, workspace, output)
        kernels.norm(output, self._post_attention_norm, hidden_states, add=True)
        kernels.norm(hidden_states, self._mlp_norm, normed)
        self._mlp.forward(normed, workspace, output, add=False)
        kernels.norm(output, self._post_mlp_norm, hidden_states, add=True)


class _Attention:
    """Unscaled attention over a whole image.

    The checkpoint rotates each half of a head by itself: one by the column, and one by the row. The kernels
    pair the head's halves instead, so the middle quarters of each query and key head are swapped at load.
    """

    def __init__(
        self, loader: WeightLoader, spec: AttentionSpec, hidden_size: int, eps: float, is_clipped: bool
    ) -> None:
        self._kernels = loader.kernels
        q_size = spec.num_heads * spec.head_dim
        kv_size = spec.num_kv_heads * spec.head_dim

        def rope_order(size: int) -> Tensor:
            return torch.arange(size).view(-1, 2, 2, int(spec.head_dim) // 4).transpose(1, 2).flatten()

        self._q_proj = ClippedLinear(loader, "q_proj", q_size, hidden_size, is_clipped, rope_order(q_size))
        self._k_proj = ClippedLinear(loader, "k_proj", kv_size, hidden_size, is_clipped, rope_order(kv_size))
        self._v_proj = ClippedLinear(loader, "v_proj", kv_size, hidden_size, is_clipped)
        self._o_proj = ClippedLinear(loader, "o_proj", hidden_size, q_size, is_clipped)
        head_order = rope_order(spec.head_dim).to(loader.kernels.device)
        q_norm = loader.rms_norm("q_norm", spec.head_dim, eps)
        k_norm = loader.rms_norm("k_norm", spec.head_dim, eps)
        self._q_norm = replace(q_norm, weight=q_norm.weight[head_order])
        self._k_norm = replace(k_norm, weight=k_norm.weight[head_order])
        self._v_norm = loader.norm(NormSpec("v_norm", eps, has_weight=False), spec.head_dim)

    def project_qkv(self, x: Tensor, batch: ForwardBatch, workspace: Workspace) -> Tensor:
        """Caches the tokens' keys and values, and returns their queries, which lie in the workspace."""
        kernels = self._kernels
        queries = self._q_proj(x, workspace.get("queries", len(x), self._q_proj.out_features))
        keys = self._k_proj(x, workspace.get("keys", len(x), self._k_proj.out_features))
        values = self._v_proj(x, workspace.get("values", len(x), self._v_proj.out_features))
        for heads, norm in ((queries, self._q_norm), (keys, self._k_norm)):
            kernels.norm(heads, norm, heads)
            kernels.rotary_embedding(heads, batch.positions, batch.rope_tables[0])
        kernels.norm(values, self._v_norm, values)
        kernels.write_kv_cache(keys, values, batch.slot_mappings[0], batch.kv_caches[0])
        return queries

    def attend(self, queries: Tensor, batch: ForwardBatch, workspace: Workspace, out: Tensor) -> None:
        attn_output = workspace.get("attn_output", *queries.shape)
        self._kernels.attention(queries, batch.kv_caches[0], batch.attn_metadata[0], attn_output, scale=1.0)
        self._o_proj(attn_output, out)


class _ClippedMLP:
    """A gated MLP whose gate and up projections are clipped before the activation."""

    def __init__(self, loader: WeightLoader, spec: MLPSpec, hidden_size: int) -> None:
        if spec.activation != "gelu_pytorch_tanh":
            raise ValueError(
                f"a clipped tower's activation must be gelu_pytorch_tanh, not {spec.activation!r}"
            )
        loader = loader.child("mlp")
        self._kernels = loader.kernels
        size = spec.intermediate_size
        self._gate_proj = ClippedLinear(loader, "gate_proj", size, hidden_size, is_clipped=True)
        self._up_proj = ClippedLinear(loader, "up_proj", size, hidden_size, is_clipped=True)
        self._down_proj = ClippedLinear(loader, "down_proj", hidden_size, size, is_clipped=True)

    def forward(self, x: Tensor, workspace: Workspace, out: Tensor, add: bool) -> None:
        assert not add
        gate = self._gate_proj(x, workspace.get("gate", len(x), self._gate_proj.out_features))
        up = self._up_proj(x, workspace.get("intermediate", *gate.shape))
        self._kernels.gelu_tanh_gate(up, gate, up)
        self._down_proj(up, out)
