"""Packing of weights into the panels that `integer_microkernel` reads."""

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels import integer_rounding
from triptych.kernels.cpu import gemm
from triptych.kernels.cpu.integer_microkernel import CODES_PER_LANE, PanelLayout
from triptych.kernels.cpu.memory import Arena
from triptych.kernels.cpu.packing import (
    PackedLinear,
    Parts,
    Run,
    as_panels,
    pack_bias,
    pair_columns,
    row_addresses,
    sample_rows,
    shape_of,
    with_contiguous_rows,
)
from triptych.kernels.cpu.quantize_weights import QUANTIZE_SCRATCH_FLOATS, QuantizeWeight
from triptych.kernels.cpu.target import LANES, NR
from triptych.kernels.integer_rounding import GROUP_SIZE, INT4_GROUP_SIZE, MAX_SAMPLED_ROWS
from triptych.kernels.interface import Activation
from triptych.kernels.quantization import QuantizedWeight, concat_weights

_WEIGHT_FORMATS = {
    PanelLayout(8): gemm.INT8,
    PanelLayout(4): gemm.INT4,
    PanelLayout(4, has_zero_points=True): gemm.INT4_WITH_ZERO_POINTS,
}
_KERNEL_DTYPES = (torch.bfloat16, torch.float32)
"""The dtypes that `QuantizeWeight` reads in place. Other weights are converted a chunk at a time."""
_PANELS_PER_CHUNK = 512 // NR
"""Enough panels to give every thread one, and few enough that a float32 copy of their rows is small."""


def pack(
    weight: Parts, bias: Tensor | None, activation: Activation, *, num_bits: int, arena: Arena, run: Run
) -> PackedLinear:
    """Rounds a weight into `arena`, or copies its own codes there if they can be multiplied as they are."""
    num_rows, in_features = shape_of(weight)
    num_projections = 2 if activation.is_gated else 1
    first_part = weight[0] if isinstance(weight, list) else weight
    keeps_codes = integer_rounding.keeps_codes(first_part, num_bits)
    has_zero_points = keeps_codes and isinstance(weight, QuantizedWeight) and weight.offsets is not None
    layout = PanelLayout(integer_rounding.stored_bits(first_part, num_bits), has_zero_points)
    padded_width = cdiv(in_features, GROUP_SIZE) * GROUP_SIZE
    panel_bytes = padded_width // layout.group_size * layout.block_bytes
    num_panels = cdiv(num_rows, NR)
    panels = arena.allocate(num_panels * panel_bytes, torch.uint8).view(num_panels, panel_bytes)

    column_scales = torch.ones(padded_width)
    input_scales = None
    if layout.num_bits == 4 and isinstance(weight, list):
        column_scales[:in_features] = integer_rounding.column_scales(sample_rows(weight, MAX_SAMPLED_ROWS))
        input_scales = 1 / column_scales

    # The first row pads the last panel.
    row_indices = as_panels(torch.arange(num_rows), num_projections)
    if isinstance(weight, list) and weight[0].dtype in _KERNEL_DTYPES and in_features == padded_width:
        _round_rows(weight, row_indices, column_scales, layout, panels, run)
    else:
        whole = concat_weights(weight) if isinstance(weight, list) else weight
        chunks = zip(row_indices.split(_PANELS_PER_CHUNK), panels.split(_PANELS_PER_CHUNK), strict=True)
        for indices, targets in chunks:
            chunk = whole[indices.flatten()]
            if keeps_codes and isinstance(chunk, QuantizedWeight):
                targets.copy_(_panels_of_codes(chunk, padded_width))
            else:
                rows = functional.pad(chunk.float(), (0, padded_width - in_features))
                _round_rows([rows], torch.arange(len(rows)), column_scales, layout, targets, run)

    return PackedLinear(
        weight=panels,
        bias=pack_bias(bias, num_projections),
        activation=activation,
        in_features=in_features,
        out_features=num_rows // num_projections,
        weight_format=_WEIGHT_FORMATS[layout],
        panel_offsets=torch.arange(num_panels + 1) * panel_bytes,
        is_rotated=not keeps_codes,
        input_scales=input_scales,
    )


def _round_rows(
    parts: list[Tensor],
    row_indices: Tensor,
    column_scales: Tensor,
    layout: PanelLayout,
    panels: Tensor,
    run: Run,
) -> None:
    """Rounds stacked matrices into `panels`. `row_indices` has the row of each of their columns."""
    parts = [with_contiguous_rows(part) for part in parts]
    rows = row_addresses(parts)[row_indices.flatten()]
    operation = QuantizeWeight(
        rows=rows.data_ptr(),
        is_bfloat16=parts[0].dtype == torch.bfloat16,
        width=parts[0].shape[1],
        column_scales=column_scales.data_ptr(),
        num_bits=layout.num_bits,
        panels=panels.data_ptr(),
        panel_bytes=panels.shape[1],
    )
    run(operation, len(panels), QUANTIZE_SCRATCH_FLOATS)


def _panels_of_codes(weight: QuantizedWeight, padded_width: int) -> Tensor:
    """Returns a 4-bit weight of whole panels, with its own codes, as uint8 [num_panels, panel_bytes]."""
    group_starts = torch.arange(0, padded_width, INT4_GROUP_SIZE)
    groups = (group_starts // weight.group_size).clamp(max=weight.scales.shape[1] - 1)
    factors = [weight.scales]
    if weight.offsets is not None:
        factors.append(integer_rounding.unsigned_zero_points(weight))
    sections = []
    for factor in factors:
        by_block = factor[:, groups].bfloat16().unflatten(0, (-1, NR)).transpose(1, 2)
        sections.append(pair_columns(by_block).contiguous().view(torch.uint8))

    # Padded inputs are zero, so their codes do not matter.
    codes = functional.pad(weight.codes + 8, (0, padded_width - weight.shape[1]))
    low, high = codes.unflatten(0, (-1, NR // LANES // 2, 2, LANES)).unbind(2)
    code_pairs = (low | high << 4).flatten(1, 2).unflatten(2, (len(groups), -1, CODES_PER_LANE))
    sections.append(code_pairs.permute(0, 2, 3, 1, 4).flatten(2))
    return torch.cat(sections, dim=2).flatten(1)
