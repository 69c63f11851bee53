"""The two kinds of self-attention. Each goes from a layer's normalised input to the heads' results."""

from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.kernels.interface import Kernels, LayerKVCache, Linear, Norm
from triptych.models.layers.workspace import Placement, Workspace
from triptych.models.text_config import LatentConfig


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    query_width: int
    head_norms: tuple[Norm, Norm] | None = None

    def run(
        self,
        kernels: Kernels,
        x: Tensor,
        place: Placement,
        rotary: Tensor | None,
        cache: LayerKVCache,
        work: Workspace,
    ) -> Tensor:
        qkv, kv_width = (
            work.take("qkv", len(x), self.qkv.out_features),
            (self.qkv.out_features - self.query_width) // 2,
        )
        queries, keys, values = qkv.split_with_sizes([self.query_width, kv_width, kv_width], 1)
        kernels.linear(x, self.qkv, qkv)
        for heads, norm in zip((queries, keys), self.head_norms or (), strict=False):
            kernels.norm(heads, norm, heads)
        if rotary is not None:
            kernels.rotary_embedding(qkv[:, :-kv_width], place.positions, rotary)
        kernels.write_kv_cache(keys, values, place.slots, cache)
        kernels.attention(
            queries, cache, place.attn_metadata, attended := work.take("attended", *queries.shape)
        )
        return attended


@dataclass(frozen=True)
class LatentAttention:
    """Keys and values are never made. Each query is taken to the latent's space, and its result back."""

    sizes: LatentConfig
    projection: Linear
    """Gives the queries' plain parts, the latent, the rotary key, and the queries' rotary parts."""
    latent_norm: Norm
    to_latent: list[Linear]
    from_latent: list[Linear]

    def run(
        self,
        kernels: Kernels,
        x: Tensor,
        place: Placement,
        rotary: Tensor | None,
        cache: LayerKVCache,
        work: Workspace,
    ) -> Tensor:
        assert rotary is not None
        sizes, heads, rows = self.sizes, len(self.to_latent), len(x)
        plain_width, key_size = heads * sizes.plain_size, sizes.rank + sizes.rotary_size
        kernels.linear(x, self.projection, projected := work.take("qkv", rows, self.projection.out_features))
        plain, key, turned = projected.split_with_sizes([plain_width, key_size, heads * sizes.rotary_size], 1)
        kernels.norm(key[:, : sizes.rank], self.latent_norm, key[:, : sizes.rank])
        kernels.rotary_embedding(projected[:, plain_width + sizes.rank :], place.positions, rotary)
        kernels.write_kv_cache(key, None, place.slots, cache)

        queries, every_row = work.take("queries", rows, heads * key_size), torch.arange(rows, device=x.device)
        parts = (each.chunk(heads, 1) for each in (queries, plain, turned))
        for layer, query, its_plain, its_turned in zip(self.to_latent, *parts, strict=True):
            kernels.linear(its_plain, layer, query[:, : sizes.rank])
            kernels.index_select(its_turned, every_row, query[:, sizes.rank :])
        mixed, attended = (
            work.take("mixed", rows, heads * sizes.rank),
            work.take("attended", rows, heads * sizes.value_size),
        )
        kernels.attention(
            queries, cache, place.attn_metadata, mixed, scale=(sizes.plain_size + sizes.rotary_size) ** -0.5
        )
        for layer, latent, out in zip(
            self.from_latent, mixed.chunk(heads, 1), attended.chunk(heads, 1), strict=True
        ):
            kernels.linear(latent, layer, out)
        return attended
