"""Stacks the weights of a layer's experts on a GPU, so that one launch runs all that are stored alike."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from triptych.kernels.cuda.packing import CudaLinear
from triptych.kernels.interface import Linear
from triptych.kernels.split_linear import SplitLinear

_PER_EXPERT_FIELDS = ("weight", "bias", "scales", "offsets", "group_indices")


@dataclass(frozen=True)
class ExpertStack:
    """Experts, or parts of split ones, that are stored alike."""

    first: CudaLinear
    """The first of them. Its tensors are views of stacked ones, so a kernel reaches the others from it."""
    columns: slice
    """The columns of the output that they compute."""
    slots: Tensor | None
    """int32 [num_experts] Each expert's index in the stack, or -1. None if the stack has every expert."""


class CudaExperts(list[Linear]):
    """What `Kernels.group_experts` returns. Its items give only the shapes, and `stacks` has the weights."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        super().__init__(
            Linear(torch.empty(0), None, layer.activation, layer.in_features, layer.out_features)
            for layer in layers
        )
        # A key starts with the part's place in its layer, so that up projections sort before their gates.
        alike: dict[tuple[int, int, int, Hashable], dict[int, CudaLinear]] = {}
        for expert, layer in enumerate(layers):
            parts = layer.parts if isinstance(layer, SplitLinear) else [(layer, slice(0, layer.out_features))]
            for place, (part, columns) in enumerate(parts):
                part = cast(CudaLinear, part)
                alike.setdefault((place, columns.start, columns.stop, _layout(part)), {})[expert] = part
        self.stacks = [
            _stack(alike[key], slice(key[1], key[2]), len(layers))
            for key in sorted(alike, key=lambda key: key[0])
        ]


def _layout(layer: CudaLinear) -> Hashable:
    """Returns what layers must have in common to be stacked."""
    absent = tuple(getattr(layer, name) is None for name in _PER_EXPERT_FIELDS)
    return layer.activation, layer.code_type, layer.group_size, absent


def _stack(layers: dict[int, CudaLinear], columns: slice, num_experts: int) -> ExpertStack:
    """Stacks layers that are given by the index of their expert."""
    first = next(iter(layers.values()))
    views: dict[str, Any] = {}
    for name in _PER_EXPERT_FIELDS:
        if getattr(first, name) is not None:
            views[name] = torch.stack([getattr(layer, name) for layer in layers.values()])[0]
    slots = None
    if len(layers) < num_experts:
        slots = torch.full((num_experts,), -1, dtype=torch.int32)
        slots[list(layers)] = torch.arange(len(layers), dtype=torch.int32)
        slots = slots.to(first.weight.device)
    return ExpertStack(replace(first, **views), columns, slots)
