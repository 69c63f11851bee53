"""The common form of quantized weights, which checkpoint formats are read into and back ends pack from."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
_QUANTIZE_CHUNK_VALUES = 1 << 20
"""The number of weights quantized at a time, which bounds the size of the float32 temporaries."""


class CodeType(IntEnum):
    """How a quantized weight's codes give their values."""

    TABLE4 = 1
    """A 4-bit index into a table of values, as in NF4."""
    INT4 = 2
    """An integer from -8 to 7."""
    INT8 = 3
    """An integer from -128 to 127."""
    FP8 = 4
    """An e4m3 number."""

    @property
    def is_4bit(self) -> bool:
        return self in (CodeType.TABLE4, CodeType.INT4)


@dataclass(frozen=True)
class QuantizedWeight:
    """A 4-bit or 8-bit matrix. Each weight is value(code) * scale + offset, with its group's factors."""

    codes: Tensor
    """uint8 [out_features, in_features] One code in each byte, even for 4 bits. Integers are int8's bytes."""
    code_type: CodeType
    group_size: int
    """The number of inputs that share a scale. The last group may be short."""
    scales: Tensor
    """float32 [out_features, num_groups]"""
    offsets: Tensor | None = None
    """float32 [out_features, num_groups], or None for symmetric quantization."""
    table: Tensor | None = None
    """float32 [16] The value of each code, for TABLE4."""
    group_indices: Tensor | None = None
    """int32 [in_features] Each input's group under activation order. None if groups are adjacent inputs."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, outputs: slice | Tensor) -> "QuantizedWeight":
        """Selects output features, as indexing a plain weight's first axis does."""
        offsets = None if self.offsets is None else self.offsets[outputs]
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], offsets=offsets)

    def float(self) -> Tensor:
        """Dequantizes the weight to float32 [out_features, in_features]."""
        if self.table is not None:
            values = self.table[self.codes.int()]
        else:
            values = self.codes.view(FP8 if self.code_type == CodeType.FP8 else torch.int8).float()
        group_indices = self.group_indices
        if group_indices is None:
            group_indices = torch.arange(self.shape[1]) // self.group_size
        values = values * self.scales[:, group_indices]
        if self.offsets is not None:
            values = values + self.offsets[:, group_indices]
        return values


Weight = Tensor | QuantizedWeight


def storage_key(weight: Weight) -> Hashable:
    """Returns what weights must have in common to be concatenated as they are."""
    if isinstance(weight, Tensor):
        return None
    table = None if weight.table is None else weight.table.numpy().tobytes()
    group_indices = None if weight.group_indices is None else weight.group_indices.numpy().tobytes()
    return weight.code_type, weight.group_size, weight.offsets is None, table, group_indices


def concat_weights(weights: Sequence[Weight]) -> Weight:
    """Concatenates weights that have one `storage_key` along their output features."""
    if len(weights) == 1:
        return weights[0]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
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
    return QuantizedWeight(codes, CodeType.FP8, group_size=in_features, scales=scales)


def cast_to_fp8(values: Tensor) -> Tensor:
    """Rounds values to the nearest FP8 numbers, saturating at FP8_MAX, and returns their bytes as uint8."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
