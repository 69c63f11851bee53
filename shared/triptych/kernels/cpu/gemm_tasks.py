"""A packed layer's GEMM operands, and how the GEMM is divided into tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import cdiv
from triptych.core.sizes import KIB
from triptych.kernels.cpu import gemm, packing
from triptych.kernels.cpu.gemv import GEMV_PANELS
from triptych.kernels.cpu.integer_microkernel import INT4_MR, INT8_MR
from triptych.kernels.cpu.target import MR, NR

_ZEROS = torch.zeros(NR)
"""The stand-in for a GEMM operand that a layer does not have, such as a bias."""
_MAX_INPUT_BYTES_PER_TASK = 384 * KIB
"""The size of a GEMM task's input rows, which stay in the core's own cache from one panel to the next."""
_MIN_PRODUCTS_PER_TASK = 1 << 16
"""Claiming a task takes about as long as a tenth of this many multiplications."""
_TILE_ROWS = {gemm.INT8: INT8_MR, gemm.INT4: INT4_MR, gemm.INT4_WITH_ZERO_POINTS: INT4_MR}


def rows_per_task(layer: packing.PackedLinear, x: Tensor) -> int:
    """Returns a GEMM's mc, which spreads its tiles evenly over as few row blocks as fit the cache."""
    num_rows, row_floats = x.shape
    mr = _TILE_ROWS.get(layer.weight_format, MR)
    num_tiles = cdiv(max(num_rows, 1), mr)
    max_tiles_per_task = max(_MAX_INPUT_BYTES_PER_TASK // (4 * row_floats * mr), 4)
    num_row_blocks = cdiv(num_tiles, max_tiles_per_task)
    return cdiv(num_tiles, num_row_blocks) * mr


def _panels_per_task(layer: packing.PackedLinear, num_rows: int) -> int:
    multiple = GEMV_PANELS if num_rows <= 1 else 1
    num_products = max(num_rows, 1) * layer.in_features * NR * multiple
    return cdiv(_MIN_PRODUCTS_PER_TASK, num_products) * multiple


def tasks_per_row_block(op: gemm.Gemm) -> int:
    return cdiv(op.num_panels, op.panels_per_task)


def unbound_gemm(layer: packing.PackedLinear, num_rows: int = 1) -> gemm.Gemm:
    """Returns a layer's operands, for tasks of `num_rows`, with zeros for the input and the output."""
    bias = _ZEROS if layer.bias is None else layer.bias
    table = _ZEROS if layer.table is None else layer.table
    return gemm.Gemm(
        m=0,
        n=layer.out_features,
        k=layer.in_features,
        mc=0,
        x=0,
        x_stride=0,
        has_bfloat16_inputs=layer.has_bfloat16_inputs,
        weight=layer.weight.data_ptr(),
        weight_format=layer.weight_format,
        panel_offsets=layer.panel_offsets.data_ptr(),
        num_panels=layer.panel_offsets.shape[0] - 1,
        panels_per_task=_panels_per_task(layer, num_rows),
        bias=bias.data_ptr(),
        bias_stride=0 if layer.bias is None else NR,
        activation=layer.activation,
        out=0,
        out_stride=0,
        add=False,
        base_exponent=layer.base_exponent,
        code_type=layer.code_type,
        table=table.data_ptr(),
        group_size=layer.group_size,
        num_groups=layer.num_groups,
        group_indices=0 if layer.group_indices is None else layer.group_indices.data_ptr(),
        has_group_indices=layer.group_indices is not None,
        has_offsets=layer.has_offsets,
        zeros=_ZEROS.data_ptr(),
    )


class PackedExperts(list[packing.PackedLinear]):
    """Experts of one shape, with the arrays that `PlanGroupedGemm` fills in at every step."""

    def __init__(self, layers: Sequence[packing.PackedLinear]) -> None:
        super().__init__(layers)
        gemms = [unbound_gemm(layer) for layer in layers]
        self.tasks_per_row_block = tasks_per_row_block(gemms[0])
        self.gemms = torch.tensor(gemms, dtype=torch.int64)
        self.input_scales = torch.tensor([layer.input_scales_address for layer in layers])
        """int64 [num_experts] The addresses of the experts' `input_scales`."""
        self.first_tasks = torch.zeros(len(layers) + 1, dtype=torch.int64)
