"""Between torch's tensors and raw ones, without copying."""

import torch
from torch import Tensor

from triptych.core.raw_tensor import RawTensor


def to_torch(raw: RawTensor) -> Tensor:
    return torch.frombuffer(raw.data, dtype=getattr(torch, raw.dtype)).view(raw.shape)


def from_torch(tensor: Tensor) -> RawTensor:
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
    return RawTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), data)
