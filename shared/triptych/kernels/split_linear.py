"""Fused linear layers whose projections are stored in different ways, and so run one after another.

That happens when a checkpoint leaves one of q, k and v unquantized, or gives gate and up different activation
orders. Each projection stays as small as it is stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from triptych.kernels.interface import Activation, Kernels, Linear
from triptych.kernels.quantization import Weight, storage_key

_GATE_ACTIVATIONS = {
    Activation.SWIGLU: Activation.SILU_AND_MUL,
    Activation.GEGLU_TANH: Activation.GELU_TANH_AND_MUL,
}


@dataclass(frozen=True)
class SplitLinear(Linear):
    """A layer that is made of packed layers with the same input. Its own `weight` is empty."""

    parts: tuple[tuple[Linear, slice], ...]
    """Each part and its columns of the output, in the order in which they must run."""

    def run(self, kernels: Kernels, x: Tensor, out: Tensor, *, add: bool) -> None:
        """Implements `Kernels.linear`."""
        if add and self.activation.is_gated:
            raise ValueError("a split gated layer keeps its up projection in `out`, so it cannot add to it")
        for part, columns in self.parts:
            kernels.linear(x, part, out[:, columns], add=add)


def pack_fused(
    kernels: Kernels,
    weights: Sequence[Weight],
    bias: Tensor | None = None,
    activation: Activation = Activation.NONE,
    *,
    small_batch: bool = False,
    integer_bits: int = 0,
) -> Linear:
    """Packs [out_features, in_features] weights as one layer, which is split only if they differ in kind.

    For a gated activation, several weights are the gate and the up projection.
    """
    runs = [list(run) for _, run in groupby(weights, storage_key)]
    pack = partial(kernels.pack, small_batch=small_batch, integer_bits=integer_bits)
    if len(runs) == 1:
        return pack(runs[0], bias, activation)

    def pack_part(run: list[Weight], first_row: int, part_activation: Activation) -> Linear:
        part_bias = None if bias is None else bias[first_row : first_row + _count_rows(run)]
        return pack(run, part_bias, part_activation)

    parts = []
    if activation.is_gated:
        gate, up = runs
        width = _count_rows(up)
        parts.append((pack_part(up, width, Activation.NONE), slice(0, width)))
        parts.append((pack_part(gate, 0, _GATE_ACTIVATIONS[activation]), slice(0, width)))
    else:
        width = 0
        for run in runs:
            parts.append((pack_part(run, width, activation), slice(width, width + _count_rows(run))))
            width += _count_rows(run)
    return SplitLinear(torch.empty(0), None, activation, weights[0].shape[1], width, tuple(parts))


def _count_rows(weights: Sequence[Weight]) -> int:
    return sum(weight.shape[0] for weight in weights)
