"""Conversions between torch tensors and `RawTensor`, the form in which tensors cross processes."""

import torch
from torch import Tensor

from triptych.core.raw_tensor import RawTensor


def to_torch(raw: RawTensor) -> Tensor:
    """Returns a tensor that shares the memory of `raw`."""
    return torch.frombuffer(raw.data, dtype=getattr(torch, raw.dtype)).view(raw.shape)


def from_torch(tensor: Tensor) -> RawTensor:
    """Returns a `RawTensor` for a CPU tensor, sharing its memory if it is contiguous."""
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
    dtype = str(tensor.dtype).removeprefix("torch.")
    return RawTensor(tuple(tensor.shape), dtype, data)


def is_finite(tensor: Tensor) -> bool:
    """Returns whether a tensor has no NaN or infinity, without allocating a mask as `isfinite` does."""
    # A NaN anywhere makes both extremes NaN.
    minimum, maximum = tensor.aminmax()
    return bool(minimum.isfinite() & maximum.isfinite())
