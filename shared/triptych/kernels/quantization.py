"""The common form of quantized weights, which checkpoint formats are read into and back ends pack from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
_QUANTIZE_CHUNK_VALUES = 1 << 20
"""The number of weights quantized at a time, which bounds the size of the float32 temporaries."""


@dataclass(frozen=True)
class QuantizedWeight:
    """A 4-bit or FP8 weight matrix. Each weight is value(code) * scale + offset, with its group's factors."""

    codes: Tensor
    """uint8 [out_features, in_features] One code in each byte, even for 4-bit codes."""
    table: Tensor | None
    """float32 [16] The value of each 4-bit code, or None if the codes are FP8 numbers."""
    group_size: int
    """The group size: the number of adjacent inputs that share a scale. The last group may be short."""
    scales: Tensor
    """float32 [out_features, num_groups]"""
    offsets: Tensor | None = None
    """float32 [out_features, num_groups], or None for symmetric quantization."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, outputs: slice | Tensor) -> "QuantizedWeight":
        """Selects output features, as indexing a plain weight's first axis does."""
        offsets = None if self.offsets is None else self.offsets[outputs]
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], offsets=offsets)

    def float(self) -> Tensor:
        """Dequantizes the weight to float32 [out_features, in_features]."""
        values = self.codes.view(FP8).float() if self.table is None else self.table[self.codes.int()]
        group_indices = torch.arange(self.shape[1]) // self.group_size
        values = values * self.scales[:, group_indices]
        if self.offsets is not None:
            values = values + self.offsets[:, group_indices]
        return values


Weight = Tensor | QuantizedWeight


def _scheme(weight: QuantizedWeight) -> tuple[object, ...]:
    """Returns what quantized weights must have in common to be concatenated as they are."""
    table = None if weight.table is None else tuple(weight.table.tolist())
    return weight.group_size, weight.offsets is None, table


def concat_weights(weights: Sequence[Weight]) -> Weight:
    """Concatenates weights along their output features.

    Unless all are quantized in the same way, they are dequantized, to the type of the first plain weight
    or else to float32.
    """
    if len(weights) == 1:
        return weights[0]
    plain = [weight for weight in weights if isinstance(weight, Tensor)]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if plain or len({_scheme(weight) for weight in quantized}) > 1:
        dtype = plain[0].dtype if plain else torch.float32
        tensors = [weight if isinstance(weight, Tensor) else weight.float().to(dtype) for weight in weights]
        return torch.cat(tensors)
    offsets = [weight.offsets for weight in quantized if weight.offsets is not None]
    return replace(
        quantized[0],
        codes=torch.cat([weight.codes for weight in quantized]),
        scales=torch.cat([weight.scales for weight in quantized]),
        offsets=torch.cat(offsets) if offsets else None,
    )


def quantize_fp8(weight: Tensor) -> QuantizedWeight:
    """Quantizes an [out_features, in_features] weight to FP8, with one scale for each output feature."""
    out_features, in_features = weight.shape
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    scales = torch.empty(out_features, 1)
    chunk_rows = math.ceil(_QUANTIZE_CHUNK_VALUES / in_features)
    for start in range(0, out_features, chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk = weight[rows].float()
        scales[rows] = chunk.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / FP8_MAX
        codes[rows] = cast_to_fp8(chunk / scales[rows])
    return QuantizedWeight(codes, table=None, group_size=in_features, scales=scales)


def cast_to_fp8(values: Tensor) -> Tensor:
    """Rounds values to the nearest FP8 numbers, saturating at FP8_MAX, and returns their bytes as uint8."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
