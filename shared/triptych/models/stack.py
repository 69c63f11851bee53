"""The one transformer stack: language models, Whisper's decoder and the towers are all made of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from triptych.kernels.interface import Kernels, LayerCache, Linear, Norm, Visibility


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size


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
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    cross: CrossAttention | None = None


@dataclass(frozen=True)
class Placement:
    """Where the rows of a batch stand in their sequences and in the cache."""

    positions: Tensor
    slots: Tensor
    visible: Visibility
    cross_visible: Visibility | None = None


class Stack:
    def __init__(
        self, kernels: Kernels, shape: Shape, layers: list[Layer], max_rows: int, rotary: Tensor | None = None
    ) -> None:
        self.kernels, self.shape, self.layers, self._rotary = kernels, shape, layers, rotary
        widths = shape.hidden, shape.query_width + 2 * shape.kv_width, shape.query_width, shape.intermediate
        self._buffers = [kernels.allocate_rows(max_rows, width) for width in widths]
        self.cross_queries = {
            index: kernels.allocate_rows(max_rows, shape.query_width)
            for index, layer in enumerate(layers)
            if layer.cross and layer.cross.watched_heads
        }
        """Those of the last pass, for the layers with watched heads."""

    def run(self, hidden: Tensor, place: Placement, caches: Sequence[LayerCache]) -> None:
        """Passes `hidden` through every layer, in place. Kernel calls only, so it can be captured."""
        kernels, shape = self.kernels, self.shape
        normed, qkv, attended, activated = (buffer[: len(hidden)] for buffer in self._buffers)
        queries, keys, values = qkv.split_with_sizes([shape.query_width, shape.kv_width, shape.kv_width], 1)
        queries_and_keys = qkv[:, : shape.query_width + shape.kv_width]
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            kernels.norm(hidden, layer.attention_norm, normed)
            kernels.linear(normed, layer.qkv, qkv)
            if self._rotary is not None:
                kernels.rotate(queries_and_keys, place.positions, self._rotary)
            kernels.write_cache(keys, values, place.slots, cache)
            kernels.attend(queries, cache, place.visible, attended)
            kernels.linear(attended, layer.output, hidden, add=True)
            if layer.cross and place.cross_visible:
                kernels.norm(hidden, layer.cross.norm, normed)
                asking = self.cross_queries.get(index, queries)[: len(hidden)]
                kernels.linear(normed, layer.cross.query, asking)
                kernels.attend(asking, cache, place.cross_visible, attended)
                kernels.linear(attended, layer.cross.output, hidden, add=True)
            kernels.norm(hidden, layer.mlp_norm, normed)
            kernels.linear(normed, layer.up, activated)
            kernels.linear(activated, layer.down, hidden, add=True)
