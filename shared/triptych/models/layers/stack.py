"""The one transformer stack: language models, Whisper's decoder and the towers are all made of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from triptych.kernels.interface import Kernels, LayerKVCache, Linear, Norm
from triptych.models.layers.attention import Attention, LatentAttention
from triptych.models.layers.experts import Experts
from triptych.models.layers.tensor_parallel import TensorParallelGroup
from triptych.models.layers.workspace import Placement, Workspace


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def split(cls, hidden: int, intermediate: int, heads: int) -> "Shape":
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
    attention: Attention | LatentAttention
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    cross: CrossAttention | None = None
    experts: Experts | None = None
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
        keeps_residual = self._ranks.is_first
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
        if self._ranks.count > 1:
            self.kernels.call_eagerly(lambda: self._ranks.add_up(hidden))
