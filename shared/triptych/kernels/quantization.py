"""One form for every quantised weight, between a checkpoint's layout and a back end's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is its code's value, times its group's scale, plus its group's offset."""

    codes: Tensor
    """uint8 [outputs, inputs]"""
    table: Tensor | None
    """The values of the 16 codes. Without it, a code is an FP8 number."""
    group: int
    """Adjacent inputs that share a scale. The last group may be short."""
    scales: Tensor
    """float32 [outputs, groups]"""
    offsets: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, rows: slice | Tensor) -> "QuantizedWeight":
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], offsets=offsets)

    def float(self) -> Tensor:
        values = self.codes.view(FP8).float() if self.table is None else self.table[self.codes.int()]
        groups = torch.arange(self.shape[1]) // self.group
        values = values * self.scales[:, groups]
        return values if self.offsets is None else values + self.offsets[:, groups]

    def is_like(self, other: "Weight") -> bool:
        def kind(weight: QuantizedWeight) -> tuple[object, ...]:
            return weight.group, weight.offsets is None, weight.table is None or weight.table.tolist()

        return isinstance(other, QuantizedWeight) and kind(self) == kind(other)


Weight = Tensor | QuantizedWeight


def concat_weights(weights: Sequence[Weight]) -> Weight:
    """Their outputs, one after another. Weights of different kinds are unpacked, to the plain one's type."""
    first = weights[0]
    if len(weights) == 1:
        return first
    packed = [each for each in weights if isinstance(each, QuantizedWeight)]
    if len(packed) < len(weights) or not all(map(packed[0].is_like, packed)):
        dtype = next((each.dtype for each in weights if isinstance(each, Tensor)), torch.float32)
        return torch.cat(
            [each.float().to(dtype) if isinstance(each, QuantizedWeight) else each for each in weights]
        )
    offsets = [each.offsets for each in packed if each.offsets is not None]
    return replace(
        packed[0],
        codes=torch.cat([each.codes for each in packed]),
        scales=torch.cat([each.scales for each in packed]),
        offsets=torch.cat(offsets) if offsets else None,
    )


def quantize_fp8(weight: Tensor) -> QuantizedWeight:
    """With a scale for each output."""
    codes, scales = torch.empty(weight.shape, dtype=torch.uint8), torch.empty(len(weight), 1)
    for start in range(0, len(weight), step := math.ceil((1 << 20) / weight.shape[1])):
        rows = slice(start, start + step)
        part = weight[rows].float()
        scales[rows] = part.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / FP8_MAX
        codes[rows] = cast_to_fp8(part / scales[rows])
    return QuantizedWeight(codes, None, weight.shape[1], scales)


def cast_to_fp8(values: Tensor) -> Tensor:
    """The nearest FP8 numbers, as bytes."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
