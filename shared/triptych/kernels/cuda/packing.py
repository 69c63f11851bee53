"""A weight on the GPU: [outputs, inputs] as it is, a byte for each FP8 code, or one for two 4-bit codes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.errors import StartupError
from triptych.kernels.interface import Activation, Linear
from triptych.kernels.quantization import Weight

_BY_OUTPUT = ("weight", "bias", "scales", "offsets")


@dataclass(frozen=True)
class DeviceLinear(Linear):
    """In a gated layer, each gate's row is followed by its value's."""

    bits: int = 0
    """Of a code. 0 is a plain weight."""
    group: int = 1
    scales: Tensor | None = None
    offsets: Tensor | None = None
    table: Tensor | None = None
    """None where a 4-bit code is its own value."""


def pack(
    weight: Weight, bias: Tensor | None, activation: Activation, device: torch.device, dtype: torch.dtype
) -> DeviceLinear:
    is_gated, (rows, inputs) = activation.is_gated, weight.shape

    def place(by_output: Tensor, kind: torch.dtype) -> Tensor:
        there = by_output.to(device, kind)
        return torch.stack(there.chunk(2), dim=1).flatten(0, 1) if is_gated else there.contiguous()

    layer = None if bias is None else place(bias, dtype), activation, inputs, rows // 2 if is_gated else rows
    if isinstance(weight, Tensor):
        return DeviceLinear(place(weight, dtype), *layer)
    codes, table = weight.codes, None
    if weight.table is not None:
        codes = functional.pad(codes, (0, inputs % 2))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
        table = None if weight.table.tolist() == list(range(16)) else weight.table.to(device)
    return DeviceLinear(
        place(codes, torch.uint8),
        *layer,
        bits=8 if weight.table is None else 4,
        group=int(weight.group),
        scales=place(weight.scales, torch.float32),
        offsets=None if weight.offsets is None else place(weight.offsets, torch.float32),
        table=table,
    )


def adjoin(layers: Sequence[DeviceLinear]) -> list[DeviceLinear]:
    """The same layers, each lying just after the one before, so that one kernel can reach them all."""
    if len({(each.bits, each.group, each.offsets is None, each.bias is None) for each in layers}) > 1:
        raise StartupError("on a GPU, a layer's experts must all be quantised in the same way")
    names = [name for name in _BY_OUTPUT if getattr(layers[0], name) is not None]
    whole = {name: torch.stack([getattr(each, name) for each in layers]) for name in names}
    return [
        replace(each, **{name: whole[name][index] for name in names})  # type: ignore[arg-type]
        for index, each in enumerate(layers)
    ]
