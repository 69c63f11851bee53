"""The layout of weights on a GPU: [out_features, in_features], with two 4-bit codes in a byte."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import Activation, Linear
from triptych.kernels.quantization import Weight


@dataclass(frozen=True)
class CudaLinear(Linear):
    """A linear layer on a GPU. In a gated layer, the gate's and the up projection's rows are interleaved."""

    code_type: int = 0
    """The `CodeType` of a quantized weight, or 0 for a plain one."""
    group_size: int = 1
    """The number of inputs that share a scale."""
    scales: Tensor | None = None
    offsets: Tensor | None = None
    table: Tensor | None = None
    """float32 [16] The values of TABLE4 codes."""
    group_indices: Tensor | None = None
    """int32 [in_features] The group of each input, under activation order."""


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
    if weight.code_type.is_4bit:
        codes = functional.pad(codes, (0, in_features % 2))
        codes = codes[:, ::2] & 0xF | codes[:, 1::2] << 4
    return CudaLinear(
        weight=upload(codes, torch.uint8),
        bias=bias,
        activation=activation,
        in_features=in_features,
        out_features=out_features,
        code_type=int(weight.code_type),
        group_size=int(weight.group_size),
        scales=upload(weight.scales, torch.float32),
        offsets=None if weight.offsets is None else upload(weight.offsets, torch.float32),
        table=None if weight.table is None else weight.table.to(device),
        group_indices=None if weight.group_indices is None else weight.group_indices.to(device),
    )
