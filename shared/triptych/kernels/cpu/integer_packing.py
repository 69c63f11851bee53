"""Packing of weights into the panels that `integer_microkernel` reads, a few at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels import integer_rounding
from triptych.kernels.cpu import gemm
from triptych.kernels.cpu.integer_microkernel import CODES_PER_LANE, PanelLayout
from triptych.kernels.cpu.memory import Arena
from triptych.kernels.cpu.packing import PackedLinear, pack_bias, pair_columns, split_into_panels
from triptych.kernels.cpu.quantize_weights import QuantizeWeight
from triptych.kernels.cpu.target import LANES, NR
from triptych.kernels.integer_rounding import GROUP_SIZE, INT4_GROUP_SIZE
from triptych.kernels.interface import Activation
from triptych.kernels.quantization import QuantizedWeight, Weight

_WEIGHT_FORMATS = {
    PanelLayout(8): gemm.INT8,
    PanelLayout(4): gemm.INT4,
    PanelLayout(4, has_zero_points=True): gemm.INT4_WITH_ZERO_POINTS,
}
_ROWS_PER_CHUNK = 512
"""Enough rows to give every thread a panel, and few enough that their float32 copy is small."""


def pack(
    weight: Weight,
    bias: Tensor | None,
    activation: Activation,
    *,
    num_bits: int,
    arena: Arena,
    run: Callable[[QuantizeWeight, int], None],
) -> PackedLinear:
    """Packs an [out_features, in_features] weight. `run(operation, num_tasks)` must compute at once."""
    num_rows, in_features = weight.shape
    num_projections = 2 if activation.is_gated else 1
    keeps_codes = integer_rounding.keeps_codes(weight, num_bits)
    has_zero_points = keeps_codes and isinstance(weight, QuantizedWeight) and weight.offsets is not None
    layout = PanelLayout(integer_rounding.stored_bits(weight, num_bits), has_zero_points)
    padded_width = cdiv(in_features, GROUP_SIZE) * GROUP_SIZE
    panel_bytes = padded_width // layout.group_size * layout.block_bytes
    num_panels = cdiv(num_rows, NR)
    panels = arena.allocate(num_panels * panel_bytes, torch.uint8).view(num_panels, panel_bytes)

    panel_chunks = panels.split(_ROWS_PER_CHUNK // NR)
    for chunk, targets in zip(_chunks(weight, num_projections), panel_chunks, strict=True):
        if keeps_codes and isinstance(chunk, QuantizedWeight):
            targets.copy_(_panels_of_codes(chunk, padded_width))
            continue
        rows = chunk if isinstance(chunk, Tensor) and chunk.dtype == torch.bfloat16 else chunk.float()
        if padded_width > in_features:
            rows = functional.pad(rows, (0, padded_width - in_features))
        rows = rows.contiguous()
        operation = QuantizeWeight(
            weight=rows.data_ptr(),
            is_bfloat16=rows.dtype == torch.bfloat16,
            width=padded_width,
            num_bits=layout.num_bits,
            panels=targets.data_ptr(),
            panel_bytes=panel_bytes,
        )
        run(operation, len(targets))

    return PackedLinear(
        weight=panels,
        bias=pack_bias(bias, num_projections),
        activation=activation,
        in_features=in_features,
        out_features=num_rows // num_projections,
        weight_format=_WEIGHT_FORMATS[layout],
        panel_offsets=torch.arange(num_panels + 1) * panel_bytes,
        is_rotated=not keeps_codes,
    )


def _chunks(weight: Weight, num_projections: int) -> Iterator[Weight]:
    """Yields a weight's rows in the order of the panels' columns. The first row pads the last panel."""
    row_indices = torch.arange(weight.shape[0])
    panels = split_into_panels(row_indices, num_projections, panels_per_chunk=_ROWS_PER_CHUNK // NR)
    for indices in panels:
        yield (
            weight.index_select(0, indices.flatten())
            if isinstance(weight, Tensor)
            else weight[indices.flatten()]
        )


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
