"""The towers' transformer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.interface import Activation, AttentionMetadata, Kernels, LayerKVCache, Linear, Norm
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.tensor_parallel import TensorParallelGroup


@dataclass(frozen=True)
class Placement:
    """Where the rows of a batch stand in their sequences and in the cache."""

    positions: Tensor
    """Lines of the rotary table."""
    slots: Tensor
    attn_metadata: AttentionMetadata
    cross_attn_metadata: AttentionMetadata | None = None

    def prepared(self, kernels: Kernels) -> Placement:
        cross = self.cross_attn_metadata and kernels.prepare_attention(self.cross_attn_metadata)
        return Placement(self.positions, self.slots, kernels.prepare_attention(self.attn_metadata), cross)


def place_windows(kernels: Kernels, lengths: Sequence[int]) -> Placement:
    """Runs of so many rows, in each of which every row sees all. They take the first blocks of a cache."""
    counts, width = torch.tensor(lengths), cdiv(max(lengths), kernels.block_size)
    rows, sequences = torch.arange(sum(lengths)), torch.arange(len(counts)).repeat_interleave(counts)
    slots = sequences * width * kernels.block_size + rows - (counts.cumsum(0) - counts)[sequences]
    tables = torch.arange(len(counts) * width).view(-1, width)
    rows, slots, sequences, seen, tables = (
        each.to(kernels.device) for each in (rows, slots, sequences, counts[sequences], tables)
    )
    return Placement(
        rows, slots, AttentionMetadata(sequences, seen, tables, is_causal=False, max_query_len=max(lengths))
    )


class Workspace:
    """A buffer is made at its first use and never moves, so a pass can be captured."""

    def __init__(self, max_rows: int, allocate: Callable[[int, int], Tensor]) -> None:
        self._max_rows, self._allocate = max_rows, allocate
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def take(self, name: str, rows: int, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self._allocate(self._max_rows, int(width))
        return self._buffers[name, width][:rows]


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
class Shape:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def split(cls, hidden: int, intermediate: int, heads: int) -> Shape:
        """The heads divide the width among them."""
        if hidden % heads:
            raise ValueError(f"{heads} heads do not divide a width of {hidden}")
        return cls(hidden, intermediate, heads, heads, hidden // heads)


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm
    query: Linear
    key_value: Linear
    output: Linear
    watched_heads: tuple[int, ...] = ()
    """The heads that follow the audio in time."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    cross: CrossAttention | None = None
    experts: Any = None
    """Beside them, `up` and `down` are the shared ones."""


class Stack:
    def __init__(
        self,
        kernels: Kernels,
        layers: list[Layer],
        work: Workspace,
        rotary: Tensor | None = None,
        ranks: TensorParallelGroup | None = None,
    ) -> None:
        self.kernels, self.layers, self.rotary = kernels, layers, rotary
        self._work, self._ranks = work, ranks or TensorParallelGroup()

    def run(self, hidden: Tensor, place: Placement, caches: Sequence[LayerKVCache]) -> None:
        """Passes `hidden` through every layer, in place. Kernel calls only, so it can be captured."""
        place = place.prepared(self.kernels)
        for index, cache in enumerate(caches):
            self.run_layer(index, hidden, place, cache)

    def run_layer(self, index: int, hidden: Tensor, place: Placement, cache: LayerKVCache) -> None:
        kernels, layer, work, rows = self.kernels, self.layers[index], self._work, len(hidden)
        normed, activated = (
            work.take("normed", *hidden.shape),
            work.take("activated", rows, layer.up.out_features),
        )
        # Only one rank carries the residual into the sum.
        keeps_residual = self._ranks.is_first_rank
        kernels.norm(hidden, layer.attention_norm, normed)
        attended = layer.attention.run(kernels, normed, place, self.rotary, cache, work)
        kernels.linear(attended, layer.output, hidden, add=keeps_residual)
        self._add_up(hidden)
        if layer.cross and place.cross_attn_metadata:
            kernels.norm(hidden, layer.cross.norm, normed)
            kernels.linear(normed, layer.cross.query, queries := self.cross_queries(index, rows))
            kernels.attention(queries, cache, place.cross_attn_metadata, attended)
            kernels.linear(attended, layer.cross.output, hidden, add=True)
        kernels.norm(hidden, layer.mlp_norm, normed)
        kernels.linear(normed, layer.up, activated)
        kernels.linear(activated, layer.down, hidden, add=keeps_residual)
        if layer.experts:
            layer.experts.add_to(kernels, normed, hidden, work)
        self._add_up(hidden)

    def cross_queries(self, index: int, rows: int) -> Tensor:
        """Those of a layer with watched heads outlast the pass."""
        cross = self.layers[index].cross
        assert cross
        return self._work.take(
            f"cross {index if cross.watched_heads else ''}", rows, cross.query.out_features
        )

    def _add_up(self, hidden: Tensor) -> None:
        if self._ranks.size > 1:
            self.kernels.call_eagerly(lambda: self._ranks.all_reduce(hidden))


def load_mlp(mlp: WeightLoader, hidden: int, width: int) -> tuple[Linear, Linear]:
    up = mlp.linear({"gate_proj": width, "up_proj": width}, hidden, Activation.SWIGLU)
    return up, mlp.linear({"down_proj": hidden}, width)
