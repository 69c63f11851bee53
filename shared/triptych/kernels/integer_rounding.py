"""How weights and inputs are rounded for integer products, in plain torch. The CPU kernels do the same.

Both operands are first rotated, a group at a time, by a Hadamard matrix. That leaves their product as it was,
and spreads each large input over its group. Before that, the columns of a weight that gets 4 bits are brought
nearer to one size, and the inputs are divided by the same factors.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from triptych.kernels.quantization import CodeType, QuantizedWeight, Weight

GROUP_SIZE = 64
"""The number of inputs that are rotated together and share a scale, as 8-bit weights do too."""
INT4_GROUP_SIZE = 32
"""The number of 4-bit weights that share a scale."""
INT4_PEAK_CODES = (-7.0, -7.4, -7.8, -8.2, -8.6, -9.2)
"""The values that a 4-bit group's largest weight is tried at, before clipping. The best fit is kept."""
MAX_SAMPLED_ROWS = 512
"""The number of evenly spaced rows from which a weight's `column_scales` are found."""
_COLUMN_EXPONENT = -0.75
"""A small column tends to meet large inputs. On SmolLM2 and SmolVLM this takes a quarter off the loss."""
MIN_MAGNITUDE = 1e-20
"""The least that a group's largest value counts as, so that a group of zeros has a scale."""


def keeps_codes(weight: Weight, num_bits: int) -> bool:
    """Returns whether a checkpoint's weight can be multiplied as it is, with no rotation and no new codes."""
    if not isinstance(weight, QuantizedWeight) or num_bits != 4 or weight.code_type != CodeType.INT4:
        return False
    has_whole_groups = weight.group_size % INT4_GROUP_SIZE == 0 or weight.scales.shape[1] == 1
    return has_whole_groups and weight.group_indices is None


def stored_bits(weight: Weight, num_bits: int) -> int:
    """Returns the width of a weight's codes. Any quantized again gets 8 bits, which add almost no loss."""
    return num_bits if isinstance(weight, Tensor) or keeps_codes(weight, num_bits) else 8


def column_scales(sampled_rows: Tensor) -> Tensor:
    """Returns the float32 [in_features] factors on the columns of a weight that gets 4 bits."""
    squares = sampled_rows.float().square()
    squares /= squares.mean(1, keepdim=True)
    sizes = squares.nanmean(0).nan_to_num(1).sqrt()
    return sizes.clamp(0.1, 10) ** _COLUMN_EXPONENT


def round_inputs(x: Tensor, *, rotate: bool) -> Tensor:
    """Returns float32 [num_tokens, padded_width] inputs as the integer product sees them.

    Without VNNI, the products of two adjacent inputs are summed in 16 bits. So each such pair's sum must fit
    a code, as each input must.
    """
    groups = _groups(x, rotate=rotate)
    pair_sums = groups.unflatten(2, (-1, 2)).sum(3)
    scales = _magnitudes(torch.cat([groups, pair_sums], dim=2)) / 127
    return _round_to_codes(groups, scales, num_bits=8)


def round_weight(weight: Weight, num_bits: int) -> Tensor:
    """Returns a float32 [out_features, padded_width] weight as the integer product sees it."""
    if keeps_codes(weight, num_bits):
        assert isinstance(weight, QuantizedWeight)
        return _groups(_with_bfloat16_scales(weight).float(), rotate=False).flatten(1)
    groups = _groups(weight.float(), rotate=True)
    if stored_bits(weight, num_bits) == 8:
        scales = _to_bfloat16(_magnitudes(groups) / 127)
        return _round_to_codes(groups, scales, num_bits=8)
    groups = groups.flatten(1).unflatten(1, (-1, INT4_GROUP_SIZE))
    scales = _to_bfloat16(_best_int4_scales(groups))
    return _round_to_codes(groups, scales, num_bits=4)


def _round_to_codes(groups: Tensor, scales: Tensor, num_bits: int) -> Tensor:
    """Returns groups as rows again, with each value the nearest signed code times its group's scale."""
    limit = 1 << num_bits - 1
    return ((groups / scales).round().clamp(-limit, limit - 1) * scales).flatten(1)


def unsigned_zero_points(weight: QuantizedWeight) -> Tensor:
    """Returns the value from 0 to 15 that stands for 0 in each group of a 4-bit weight with offsets."""
    assert weight.offsets is not None
    return _to_bfloat16(8 - (weight.offsets / weight.scales).nan_to_num())


def _best_int4_scales(groups: Tensor) -> Tensor:
    """Returns each group's least-squares scale, for whichever of INT4_PEAK_CODES fits best."""
    is_peak_negative = -groups.amin(2, keepdim=True) > groups.amax(2, keepdim=True)
    peaks = _magnitudes(groups) * torch.where(is_peak_negative, -1, 1)
    best_scales = peaks
    best_fits = torch.zeros_like(peaks)
    for peak_code in INT4_PEAK_CODES:
        codes = (groups * (peak_code / peaks)).round().clamp(-8, 7)
        correlations = (codes * groups).sum(2, keepdim=True)
        scales = correlations / codes.square().sum(2, keepdim=True)
        fits = scales * correlations
        is_better = fits > best_fits
        best_scales = torch.where(is_better, scales, best_scales)
        best_fits = torch.where(is_better, fits, best_fits)
    return best_scales


def _with_bfloat16_scales(weight: QuantizedWeight) -> QuantizedWeight:
    scales = _to_bfloat16(weight.scales)
    offsets = None if weight.offsets is None else -scales * (unsigned_zero_points(weight) - 8)
    return QuantizedWeight(weight.codes, weight.code_type, weight.group_size, scales, offsets)


def _groups(matrix: Tensor, *, rotate: bool) -> Tensor:
    """Returns a matrix as float32 [num_rows, num_groups, GROUP_SIZE], padded with zeros."""
    padded = functional.pad(matrix.float(), (0, -matrix.shape[1] % GROUP_SIZE))
    groups: Tensor = padded.unflatten(1, (-1, GROUP_SIZE))
    return groups @ _hadamard_matrix() if rotate else groups


@functools.cache
def _hadamard_matrix() -> Tensor:
    """Returns Sylvester's [GROUP_SIZE, GROUP_SIZE] matrix, scaled to be orthonormal."""
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP_SIZE:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    orthonormal: Tensor = matrix / GROUP_SIZE**0.5
    return orthonormal


def _magnitudes(groups: Tensor) -> Tensor:
    return groups.abs().amax(2, keepdim=True).clamp(min=MIN_MAGNITUDE)


def _to_bfloat16(scales: Tensor) -> Tensor:
    return scales.bfloat16().float()
