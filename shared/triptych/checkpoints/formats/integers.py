"""What the integer formats share: unpacking int32 words, and weight = (code - zero_point) * scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.checkpoints.quantization_schemes import IntegerScheme
from triptych.checkpoints.shard import Shard
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.quantization import CodeType, QuantizedWeight

INT32 = ("I32",)


def unpack_signed(words: Tensor, num_bits: int, columns: slice) -> Tensor:
    """Unpacks `columns` from int32 [n, num_words], lowest bits first, into int8 [n, num_columns].

    The words hold unsigned fields of 4 or 8 bits, from which the middle of their range is subtracted.
    """
    first_word, num_skipped = divmod(columns.start, 32 // num_bits)
    end_word = cdiv(columns.stop, 32 // num_bits)
    fields = words[:, first_word:end_word].contiguous().unsqueeze(2).view(torch.uint8).flatten(1)
    if num_bits == 4:
        fields = torch.stack([fields & 0xF, fields >> 4], dim=2).flatten(1)
    fields = fields[:, num_skipped : num_skipped + columns.stop - columns.start]
    return (fields - (1 << num_bits - 1)).view(torch.int8)


@dataclass(frozen=True)
class GroupFactors:
    """The scales and zero points of a shard's rows, for all the groups of the whole matrix."""

    group_size: int
    scales: Tensor
    """[num_rows, num_groups]"""
    zero_points: Tensor | None
    """int8 [num_rows, num_groups], or None if all are 0."""
    group_indices: Tensor | None = None
    """[in_features] The group of each input under activation order, or None if groups are adjacent inputs."""

    def apply(self, codes: Tensor, num_bits: int, shard: Shard) -> QuantizedWeight:
        """Returns the weight of a shard whose signed codes are int8 [num_rows, num_columns]."""
        code_type = CodeType.INT4 if num_bits == 4 else CodeType.INT8
        codes = codes.view(torch.uint8)
        scales = self.scales.float()
        offsets = None if self.zero_points is None else -scales * self.zero_points
        if self.group_indices is not None:
            # A shard's inputs are spread over all the groups, so it keeps every scale.
            group_indices = self.group_indices[shard.columns].to(torch.int32, copy=True)
            return QuantizedWeight(
                codes, code_type, self.group_size, scales, offsets, group_indices=group_indices
            )
        aligned_size, group_starts = shard.align_groups(self.group_size)
        groups = group_starts // self.group_size
        offsets = None if offsets is None else offsets[:, groups]
        return QuantizedWeight(codes, code_type, aligned_size, scales[:, groups], offsets)


def activation_order(name: str, g_idx: Tensor, scheme: IntegerScheme) -> Tensor | None:
    """Checks the tensor `name`, which gives each input's group. Returns it, or None if it adds nothing.

    If the scheme declares activation order it is always kept, so that a layer's experts are all alike.
    """
    num_groups = scheme.num_groups(len(g_idx))
    if g_idx.min() < 0 or g_idx.max() >= num_groups:
        raise StartupError(f"{name} is damaged: its values must be from 0 to {num_groups - 1}")
    if num_groups == 1:
        return None
    is_in_order = torch.equal(g_idx.long(), torch.arange(len(g_idx)) // scheme.group_size)
    return None if is_in_order and not scheme.has_activation_order else g_idx
