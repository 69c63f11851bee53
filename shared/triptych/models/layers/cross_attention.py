"""Cross-attention from a decoder's tokens to an encoder's output."""

from torch import Tensor

from triptych.kernels.interface import LayerKVCache
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import CrossAttentionSpec


class CrossAttention:
    """Attention to an encoder's output, whose keys and values are cached when a request starts."""

    def __init__(
        self, loader: WeightLoader, spec: CrossAttentionSpec, hidden_size: int, cache: CacheLocation
    ) -> None:
        self.norm = loader.norm(spec.norm, hidden_size)
        loader = loader.child(spec.name)
        self._kernels = loader.kernels
        self.cache = cache
        self.alignment_heads = list(spec.alignment_heads)
        self.q_proj = loader.linear({"q_proj": hidden_size}, hidden_size)
        self.kv_proj = loader.linear({"k_proj": hidden_size, "v_proj": hidden_size}, hidden_size)
        self.o_proj = loader.linear({"out_proj": hidden_size}, hidden_size)

    def forward(self, x: Tensor, batch: ForwardBatch, workspace: Workspace, out: Tensor, add: bool) -> None:
        queries = self.queries(workspace, len(x))
        self._kernels.linear(x, self.q_proj, queries)
        attn_output = workspace.get("attn_output", *queries.shape)
        kv_cache = batch.kv_caches[self.cache.layer]
        self._kernels.attention(queries, kv_cache, batch.attn_metadata[self.cache.group], attn_output)
        self._kernels.linear(attn_output, self.o_proj, out, add=add)

    def queries(self, workspace: Workspace, num_tokens: int) -> Tensor:
        """Returns the layer's query buffer. With alignment heads it has its own, which outlasts the pass."""
        name = f"cross_queries {self.cache}" if self.alignment_heads else "cross_queries"
        return workspace.get(name, num_tokens, self.q_proj.out_features)

    def write_kv_cache(
        self, encoder_output: Tensor, slot_mapping: Tensor, kv_cache: LayerKVCache, scratch: Tensor
    ) -> None:
        """Caches the keys and values of an encoder's output. `scratch` is [encoder tokens, 2 * hidden]."""
        self._kernels.linear(encoder_output, self.kv_proj, scratch)
        keys, values = scratch.chunk(2, dim=1)
        self._kernels.write_kv_cache(keys, values, slot_mapping, kv_cache)
