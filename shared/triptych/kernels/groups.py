"""A grouped product as one product for each group, for back ends to which a call costs little."""

from collections.abc import Sequence

from torch import Tensor

from triptych.kernels.interface import Kernels, Linear


def one_by_one(kernels: Kernels, x: Tensor, layers: Sequence[Linear], counts: Tensor, out: Tensor) -> None:
    start = 0
    for layer, count in zip(layers, counts.tolist(), strict=True):
        if count:
            kernels.linear(x[start : start + count], layer, out[start : start + count])
            start += count
