"""Reads compressed-tensors' integer weights: "pack-quantized" (W4A16, W8A16) and "int-quantized" (W8A8).

The library names a parameter's tensors by adding suffixes to its name, as in `weight_packed` and
`weight_scale`. The scales of a layer's inputs are not read, because inputs are never quantized.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.checkpoints.formats.integers import INT32, GroupFactors, activation_order, unpack_signed
from triptych.checkpoints.quantization_schemes import IntegerScheme, find_compressed_tensors_scheme
from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import FLOAT_DTYPES, WeightReader
from triptych.kernels.quantization import Weight

_INT8 = ("I8",)
_UNSET_GROUP = -1
"""What fills a `weight_g_idx` that was saved without ever being computed."""


def has_integer_parameter(reader: WeightReader, name: str) -> bool:
    """Whether compressed-tensors has stored the parameter `name` as integers."""
    stored = reader.checkpoint.tensors.get(name)
    if stored is None:
        return reader.has(f"{name}_packed")
    method = reader.checkpoint.quantization_config.get("quant_method")
    return stored.dtype in _INT8 and method == "compressed-tensors"


@dataclass(frozen=True)
class IntegerParameter:
    """A matrix, or one for each expert, mapped from its file. Experts add a first axis to each tensor."""

    name: str
    scheme: IntegerScheme
    codes: Tensor
    """int32 [out_features, num_words], packed along the inputs, or int8 [out_features, in_features]."""
    scales: Tensor
    """[out_features, num_groups], or one for the whole matrix."""
    zero_points: Tensor | None
    """Shaped as `scales` are, or int32 [num_words, num_groups], packed along the outputs."""
    g_idx: Tensor | None
    """[in_features] The group of each input."""
    is_placeholder: bool
    """Whether the tensors come from a dry run."""

    @classmethod
    def read(cls, reader: WeightReader, name: str, shape: tuple[int, ...]) -> "IntegerParameter":
        """Reads a parameter of [out_features, in_features], or of [num_experts, ...] such matrices."""
        *experts, out_features, in_features = shape
        tensors = reader.checkpoint.tensors
        scheme = find_compressed_tensors_scheme(reader.checkpoint, name, in_features)
        if reader.has(name):
            codes = reader.read(name, shape, _INT8)
        else:
            codes = reader.read(f"{name}_packed", (*shape[:-1], scheme.num_words(in_features)), INT32)

        num_groups = scheme.num_groups(in_features)
        scales_shape = (*shape[:-1], num_groups)
        stored = tensors.get(f"{name}_scale")
        if stored and not experts and num_groups == 1 and stored.numel in (1, out_features):
            # One scale for the tensor, or for each output, which writers shape in several ways.
            scales_shape = stored.shape
        scales = reader.read(f"{name}_scale", scales_shape)

        zero_points = None
        stored = tensors.get(f"{name}_zero_point")
        if stored and stored.dtype in INT32:
            packed_shape = (*experts, scheme.num_words(out_features), num_groups)
            zero_points = reader.read(f"{name}_zero_point", packed_shape, INT32)
        elif stored or not scheme.is_symmetric:
            zero_points = reader.read(f"{name}_zero_point", scales_shape, _INT8 + FLOAT_DTYPES)

        g_idx = None
        if reader.has(f"{name}_g_idx") or scheme.has_activation_order:
            g_idx = reader.read(f"{name}_g_idx", (*experts, in_features), ("I32", "I64"))
        return cls(name, scheme, codes, scales, zero_points, g_idx, reader.is_dry_run)

    def shard(self, shard: Shard, *expert: int) -> Weight:
        """Returns a shard of the matrix, or of one expert's."""
        if self.is_placeholder:
            return shard.placeholder()
        scheme = self.scheme
        g_idx = None if self.g_idx is None else self.g_idx[expert]
        if g_idx is not None:
            is_unset = bool((g_idx == _UNSET_GROUP).all())
            g_idx = None if is_unset else activation_order(f"{self.name}_g_idx", g_idx, scheme)
        factors = GroupFactors(
            group_size=scheme.group_size or shard.in_features,
            scales=self._select_rows(self.scales[expert], shard),
            zero_points=self._zero_points(shard, expert),
            group_indices=g_idx,
        )
        codes = self.codes[expert][shard.rows]
        if codes.dtype == torch.int8:
            return factors.apply(codes[:, shard.columns], 8, shard)
        return factors.apply(unpack_signed(codes, scheme.num_bits, shard.columns), scheme.num_bits, shard)

    def _zero_points(self, shard: Shard, expert: tuple[int, ...]) -> Tensor | None:
        if self.zero_points is None:
            return None
        stored = self.zero_points[expert]
        if stored.dtype == torch.int32:
            zero_points = unpack_signed(stored.T, self.scheme.num_bits, shard.rows).T
        else:
            zero_points = self._select_rows(stored, shard)
        # Older releases saved the zeros of a symmetric scheme.
        return None if self.scheme.is_symmetric and not zero_points.any() else zero_points

    def _select_rows(self, factors: Tensor, shard: Shard) -> Tensor:
        """Returns the [num_rows, num_groups] factors of a shard, even if the matrix has only one."""
        num_groups = self.scheme.num_groups(shard.in_features)
        return factors.reshape(-1, num_groups).expand(shard.out_features, -1)[shard.rows]
