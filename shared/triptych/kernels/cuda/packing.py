"""The layout of weights on a GPU: [out_features, in_features], with two 4-bit codes in a byte."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.errors import StartupError
from triptych.kernels.interface import Activation, Linear
from triptych.kernels.quantization import Weight

_PER_EXPERT_FIELDS = ("weight", "bias", "scales", "offsets")


@dataclass(frozen=True)
class CudaLinear(Linear):
    """A linear layer on a GPU. In a gated layer, the gate's and the up projection's rows are interleaved."""

    num_bits: int = 0
    """The size of a quantized code: 4, 8 for FP8, or 0 if the weight is not quantized."""
    group_size: int = 1
    """The number of adjacent inputs that share a scale."""
    scales: Tensor | None = None
    offsets: Tensor | None = None
    table: Tensor | None = None
    """float32 [16] The values of 4-bit codes, or None if each code is its own value."""


def pack(
    weight: Weight, bias: Tensor | None, activation: Activation, device: torch.device, dtype: torch.dtype
) -> CudaLinear:
    """Copies a layer to `device`. A weight that is not quantized, and the bias, are converted to `dtype`."""
    num_rows, in_features = weight.shape
    out_features = num_rows // 2 if activation.is_gated else num_rows

    def upload(tensor: Tensor, target_dtype: torch.dtype) -> Tensor:
        on_device = tensor.to(device, target_dtype)
        if activation.is_gated:
            return torch.stack(on_device.chunk(2), dim=1).flatten(0, 1)
        return on_device.contiguous()

    if bias is not None:
        bias = upload(bias, dtype)
    if isinstance(weight, Tensor):
        return CudaLinear(upload(weight, dtype), bias, activation, in_features, out_features)

    codes = weight.codes
    table = None
    if weight.table is not None:
        codes = functional.pad(codes, (0, in_features % 2))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
        if weight.table.tolist() != list(range(16)):
            table = weight.table.to(device)
    return CudaLinear(
        weight=upload(codes, torch.uint8),
        bias=bias,
        activation=activation,
        in_features=in_features,
        out_features=out_features,
        num_bits=8 if weight.table is None else 4,
        group_size=int(weight.group_size),
        scales=upload(weight.scales, torch.float32),
        offsets=None if weight.offsets is None else upload(weight.offsets, torch.float32),
        table=table,
    )


def stack_experts(layers: Sequence[CudaLinear]) -> list[CudaLinear]:
    """Returns the layers as views of stacked tensors, so that a kernel reaches them all from the first."""
    schemes = {
        (layer.num_bits, layer.group_size, layer.offsets is None, layer.bias is None) for layer in layers
    }
    if len(schemes) > 1:
        raise StartupError("on a GPU, a layer's experts must all be quantised in the same way")
    stacked = {}
    for name in _PER_EXPERT_FIELDS:
        if getattr(layers[0], name) is not None:
            stacked[name] = torch.stack([getattr(layer, name) for layer in layers])
    experts = []
    for index, layer in enumerate(layers):
        views: dict[str, Any] = {name: tensor[index] for name, tensor in stacked.items()}
        experts.append(replace(layer, **views))
    return experts
