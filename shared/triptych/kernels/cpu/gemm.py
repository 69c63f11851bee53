"""GEMM with a fused epilogue of bias, activation and residual. A task is `mc` rows times a few panels."""

from typing import NamedTuple

from triptych.kernels.cpu.activations import gelu, gelu_tanh, quick_gelu, silu
from triptych.kernels.cpu.compression import QUAD_BYTES, QUAD_ROWS, decompress, read_flags
from triptych.kernels.cpu.dequantize import TOKEN_PANELS, QuantizedPanel, dequantize, multiply_token
from triptych.kernels.cpu.gemv import GEMV_PANELS, gemv_bfloat16, gemv_float16
from triptych.kernels.cpu.integer_microkernel import (
    CODES_PER_LANE,
    INT4_MR,
    INT8_MR,
    gemv_int4,
    gemv_int4_with_zero_points,
    gemv_int8,
    microkernel_int4,
    microkernel_int4_with_zero_points,
    microkernel_int8,
)
from triptych.kernels.cpu.jit import (
    BytePtr,
    FloatPtr,
    IntPtr,
    advance,
    as_bytes,
    as_floats,
    ceil_div,
    inlined,
    kernel,
    operands_reader,
    prefetch,
    standalone,
)
from triptych.kernels.cpu.microkernel import (
    microkernel_bfloat16,
    microkernel_bfloat16_pairs,
    microkernel_float16,
    microkernel_float32,
    upcast_bfloat16,
    upcast_float16,
)
from triptych.kernels.cpu.target import CACHE_LINE_BYTES, LANES, MR, NR, UPCAST_COMPETES_WITH_FMA
from triptych.kernels.cpu.vectors import load, masked_load, masked_store
from triptych.kernels.integer_rounding import GROUP_SIZE
from triptych.kernels.interface import Activation

# The formats of packed weights.
FLOAT32 = 0
BFLOAT16 = 1
FLOAT16 = 2
COMPRESSED_BFLOAT16 = 3
QUANTIZED = 4
# These and no others are multiplied as integers, by input records in place of floats.
INT8 = 5
INT4 = 6
INT4_WITH_ZERO_POINTS = 7

_GELU = int(Activation.GELU)
_GELU_TANH = int(Activation.GELU_TANH)
_QUICK_GELU = int(Activation.QUICK_GELU)
_SWIGLU = int(Activation.SWIGLU)
_GEGLU_TANH = int(Activation.GEGLU_TANH)
_SILU_AND_MUL = int(Activation.SILU_AND_MUL)
_GELU_TANH_AND_MUL = int(Activation.GELU_TANH_AND_MUL)

_TILE_FLOATS = MR * NR
_PREFETCH_DISTANCE_BYTES = 4096
_MANY_TILES = 8
"""The number of tiles in a task from which it pays to upcast a panel once and store the result."""
# The number of panel rows converted at a time. A small kc keeps reads from memory flowing, and a large one
# saves storing and reloading the accumulators.
_KC_ONE_TILE = 32
_KC_FEW_TILES = 128
_KC_MANY_TILES = 512


class Gemm(NamedTuple):
    """The operands of out[m, n] = activation(x[m, k] @ weight[k, n] + bias). Strides count floats."""

    m: int
    n: int
    k: int
    mc: int
    """The number of rows in a task, a multiple of MR."""
    x: FloatPtr
    x_stride: int
    has_bfloat16_inputs: int
    """1 if each float of `x` is two bfloat16 inputs. The weight is then bfloat16 too, and `k` is even."""
    weight: BytePtr
    weight_format: int
    panel_offsets: IntPtr
    """[num_panels + 1] The byte offset of each panel in `weight`, followed by that of the end."""
    num_panels: int
    panels_per_task: int
    bias: FloatPtr
    bias_stride: int
    """The distance between two panels' biases: NR, or 0 if `bias` points at NR zeros."""
    activation: int
    out: FloatPtr
    out_stride: int
    add: int
    base_exponent: int
    """The base exponent of compressed panels."""
    code_type: int
    """The `CodeType` of quantized panels."""
    table: FloatPtr
    """[16] The values of 4-bit codes."""
    group_size: int
    num_groups: int
    group_indices: IntPtr
    """[k] The group of each input, if `has_group_indices`."""
    has_group_indices: int
    has_offsets: int
    zeros: FloatPtr
    """[NR] Zeros, which stand in for the offsets of a quantized weight that has none."""


read_gemm = operands_reader(Gemm)


def scratch_floats(k: int, mc: int) -> int:
    """Returns the number of floats of scratch memory that a thread needs for one task."""
    # One tile of accumulators, a decompressed panel and its flags.
    for_compressed = _TILE_FLOATS + k * NR + k + QUAD_BYTES
    # kc rows of a float32 panel, and accumulators for all the task's rows.
    for_converted = (_KC_MANY_TILES + mc) * NR
    return max(for_compressed, for_converted)


@inlined
def _outputs_per_panel(op: Gemm) -> int:
    """Returns NR, or half of it for a gated layer, whose panels hold gate columns and then up columns."""
    return NR // 2 if op.activation in (_SWIGLU, _GEGLU_TANH) else NR


@inlined
def _prefetch_outputs(op: Gemm, first_row: int, num_rows: int, panel_index: int) -> None:
    """Prefetches a tile of `out`. A tower's outputs outgrow the core's cache and would stall the epilogue."""
    width = _outputs_per_panel(op)
    for row in range(first_row, first_row + num_rows):
        out = as_bytes(advance(op.out, row * op.out_stride + panel_index * width))
        for offset in range(0, 4 * width, CACHE_LINE_BYTES):
            prefetch(advance(out, offset))


@kernel
def epilogue(op: Gemm, acc: FloatPtr, first_row: int, num_rows: int, panel_index: int) -> None:
    """Applies the bias and the activation to the tile `acc`, and writes or adds the result to `out`."""
    width = _outputs_per_panel(op)
    bias = advance(op.bias, panel_index * op.bias_stride)
    num_columns = min(width, op.n - panel_index * width)
    for row in range(num_rows):
        out = advance(op.out, (first_row + row) * op.out_stride + panel_index * width)
        for column in range(0, num_columns, LANES):
            y = load(acc, row * NR + column) + load(bias, column)
            if op.activation == _SWIGLU:
                up = load(acc, row * NR + width + column) + load(bias, width + column)
                y = silu(y) * up
            elif op.activation == _GEGLU_TANH:
                up = load(acc, row * NR + width + column) + load(bias, width + column)
                y = gelu_tanh(y) * up
            elif op.activation == _GELU_TANH:
                y = gelu_tanh(y)
            elif op.activation == _GELU:
                y = gelu(y)
            elif op.activation == _QUICK_GELU:
                y = quick_gelu(y)
            elif op.activation == _SILU_AND_MUL:
                y = silu(y) * masked_load(out, column, num_columns)
            elif op.activation == _GELU_TANH_AND_MUL:
                y = gelu_tanh(y) * masked_load(out, column, num_columns)
            if op.add:
                y = y + masked_load(out, column, num_columns)
            masked_store(out, column, num_columns, y)


@inlined
def _quantized_panel(op: Gemm, panel: BytePtr) -> QuantizedPanel:
    """Finds the parts of the quantized panel that starts at `panel`."""
    num_scales = op.num_groups * NR
    return QuantizedPanel(
        code_type=op.code_type,
        codes=advance(panel, 4 * num_scales * (1 + op.has_offsets)),
        table=op.table,
        scales=as_floats(panel),
        offsets=advance(as_floats(panel), num_scales) if op.has_offsets else op.zeros,
        offsets_stride=NR * op.has_offsets,
        group_size=op.group_size,
        group_indices=op.group_indices,
        has_group_indices=op.has_group_indices,
    )


@kernel
def _convert_to_float32(op: Gemm, panel: BytePtr, k_start: int, k_end: int, out: FloatPtr) -> None:
    """Upcasts or dequantizes the rows `k_start` to `k_end` of a panel, and writes them to `out`."""
    if op.weight_format == BFLOAT16:
        upcast_bfloat16(advance(panel, 2 * NR * k_start), k_end - k_start, out)
    elif op.weight_format == FLOAT16:
        upcast_float16(advance(panel, 2 * NR * k_start), k_end - k_start, out)
    else:
        dequantize(_quantized_panel(op, panel), k_start, k_end, out)


@kernel
def _convert_and_multiply(
    op: Gemm,
    panel: BytePtr,
    panel_index: int,
    first_row: int,
    num_rows: int,
    scratch: FloatPtr,
    prefetch_ptr: BytePtr,
    prefetch_stride: int,
) -> None:
    """Runs a task by converting kc rows of its panel to float32 at a time, once for all its tiles."""
    num_tiles = ceil_div(num_rows, MR)
    if num_tiles == 1:
        kc = _KC_ONE_TILE
    elif num_tiles < _MANY_TILES:
        kc = _KC_FEW_TILES
    else:
        kc = _KC_MANY_TILES
    for k_start in range(0, op.k, kc):
        k = min(kc, op.k - k_start)
        is_last = k_start + kc >= op.k
        _convert_to_float32(op, panel, k_start, k_start + k, scratch)
        for row in range(0, num_rows, MR):
            m = min(MR, num_rows - row)
            acc = advance(scratch, (_KC_MANY_TILES + row) * NR)
            if is_last:
                _prefetch_outputs(op, first_row + row, m, panel_index)
            microkernel_float32(
                m=m,
                k=k,
                a=advance(op.x, (first_row + row) * op.x_stride + k_start),
                a_stride=op.x_stride,
                panel=as_bytes(scratch),
                c=acc,
                c_stride=NR,
                accumulate=k_start > 0,
                prefetch_ptr=prefetch_ptr,
                prefetch_stride=prefetch_stride,
            )
            prefetch_ptr = advance(prefetch_ptr, prefetch_stride * k)
            if is_last:
                epilogue(op, acc, first_row + row, m, panel_index)


@kernel
def _multiply_integer_panel(op: Gemm, panel_index: int, row: int, end_row: int, acc: FloatPtr) -> None:
    """Computes one panel's outputs for the rows from `row` to `end_row`, which are input records."""
    panel = advance(op.weight, op.panel_offsets[panel_index])
    panel_bytes = op.panel_offsets[1]
    num_records = ceil_div(op.k, GROUP_SIZE)
    num_steps = num_records * (GROUP_SIZE // CODES_PER_LANE)
    num_tiles = ceil_div(end_row - row, INT8_MR if op.weight_format == INT8 else INT4_MR)
    prefetch_stride = ceil_div(panel_bytes, num_steps * num_tiles)
    prefetch_ptr = advance(panel, _PREFETCH_DISTANCE_BYTES if num_tiles == 1 else panel_bytes)
    for num_tiles_left in range(num_tiles, 0, -1):
        m = ceil_div(end_row - row, num_tiles_left)
        _prefetch_outputs(op, row, m, panel_index)
        a = advance(op.x, row * op.x_stride)
        arguments = (m, num_records, a, op.x_stride, panel, acc, prefetch_ptr, prefetch_stride)
        if op.weight_format == INT8:
            microkernel_int8(*arguments)
        elif op.weight_format == INT4:
            microkernel_int4(*arguments)
        else:
            microkernel_int4_with_zero_points(*arguments)
        epilogue(op, acc, row, m, panel_index)
        row += m
        prefetch_ptr = advance(prefetch_ptr, prefetch_stride * num_steps)


@inlined
def _multiply_bfloat16(
    op: Gemm,
    row: int,
    m: int,
    k_start: int,
    k: int,
    panel: BytePtr,
    acc: FloatPtr,
    prefetch_ptr: BytePtr,
    prefetch_stride: int,
) -> None:
    """Multiplies `m` rows' inputs from `k_start` on by `k` rows of bfloat16. `acc` has the earlier sums."""
    x = advance(op.x, row * op.x_stride)
    accumulate = k_start > 0
    if op.has_bfloat16_inputs:
        a = advance(x, k_start // 2)
        stride = 2 * prefetch_stride
        microkernel_bfloat16_pairs(
            m, k // 2, a, op.x_stride, panel, acc, NR, accumulate, prefetch_ptr, stride
        )
    else:
        a = advance(x, k_start)
        microkernel_bfloat16(m, k, a, op.x_stride, panel, acc, NR, accumulate, prefetch_ptr, prefetch_stride)


@kernel
def _multiply_panel(op: Gemm, panel_index: int, row: int, end_row: int, scratch: FloatPtr) -> None:
    """Computes one panel's outputs for the rows from `row` to `end_row`, in float32."""
    panel = advance(op.weight, op.panel_offsets[panel_index])
    panel_bytes = op.panel_offsets[panel_index + 1] - op.panel_offsets[panel_index]

    # A single tile is bound by memory, and prefetches just ahead of itself. Several tiles each prefetch
    # a part of the next panel, which then arrives while they compute.
    num_tiles = ceil_div(end_row - row, MR)
    prefetch_stride = ceil_div(panel_bytes, op.k * num_tiles)
    prefetch_ptr = advance(panel, _PREFETCH_DISTANCE_BYTES if num_tiles == 1 else panel_bytes)

    is_16bit = op.weight_format in (BFLOAT16, FLOAT16)
    upcast_competes = UPCAST_COMPETES_WITH_FMA or (op.weight_format == FLOAT16 and LANES == 8)
    upcasts_once = upcast_competes and num_tiles >= _MANY_TILES and is_16bit
    if upcasts_once or op.weight_format == QUANTIZED:
        _convert_and_multiply(
            op, panel, panel_index, row, end_row - row, scratch, prefetch_ptr, prefetch_stride
        )
        return

    acc = scratch
    if op.weight_format == COMPRESSED_BFLOAT16:
        decompressed = as_bytes(advance(scratch, _TILE_FLOATS))
        flags = advance(decompressed, 2 * NR * op.k)
        quads = read_flags(panel, op.k, flags, prefetch=num_tiles == 1)
        if num_tiles == 1:
            # Decompress a few rows at a time, so that reading from memory never pauses for long.
            for k_start in range(0, op.k, _KC_ONE_TILE):
                k = min(_KC_ONE_TILE, op.k - k_start)
                next_flags = advance(flags, k_start // QUAD_ROWS)
                quads = decompress(next_flags, quads, k, op.base_exponent, decompressed, prefetch=True)
                _multiply_bfloat16(op, row, end_row - row, k_start, k, decompressed, acc, decompressed, 0)
            epilogue(op, acc, row, end_row - row, panel_index)
            return
        decompress(flags, quads, op.k, op.base_exponent, decompressed, prefetch=False)
        panel = decompressed

    accumulate = False
    for num_tiles_left in range(num_tiles, 0, -1):
        # The rows are spread evenly over the tiles.
        m = ceil_div(end_row - row, num_tiles_left)
        a = advance(op.x, row * op.x_stride)
        arguments = (m, op.k, a, op.x_stride, panel, acc, NR, accumulate, prefetch_ptr, prefetch_stride)
        if op.weight_format == FLOAT32:
            microkernel_float32(*arguments)
        elif op.weight_format == FLOAT16:
            microkernel_float16(*arguments)
        else:
            _multiply_bfloat16(op, row, m, 0, op.k, panel, acc, prefetch_ptr, prefetch_stride)
        epilogue(op, acc, row, m, panel_index)
        row += m
        prefetch_ptr = advance(prefetch_ptr, prefetch_stride * op.k)


@kernel
def _multiply_token(op: Gemm, first_panel: int, row: int, sums: FloatPtr) -> None:
    """Writes one row times each of GEMV_PANELS panels to `sums`."""
    x = advance(op.x, row * op.x_stride)
    panels = advance(op.weight, op.panel_offsets[first_panel])
    panel_bytes = op.panel_offsets[1]
    num_records = ceil_div(op.k, GROUP_SIZE)
    if op.weight_format == BFLOAT16:
        gemv_bfloat16(op.k, x, panels, sums)
    elif op.weight_format == FLOAT16:
        gemv_float16(op.k, x, panels, sums)
    elif op.weight_format == INT8:
        gemv_int8(num_records, x, panels, panel_bytes, sums)
    elif op.weight_format == INT4:
        gemv_int4(num_records, x, panels, panel_bytes, sums)
    elif op.weight_format == INT4_WITH_ZERO_POINTS:
        gemv_int4_with_zero_points(num_records, x, panels, panel_bytes, sums)
    else:
        for index in range(0, GEMV_PANELS, TOKEN_PANELS):
            first = _quantized_panel(op, advance(panels, index * panel_bytes))
            last = _quantized_panel(op, advance(panels, (index + TOKEN_PANELS - 1) * panel_bytes))
            multiply_token(first, last, op.k, x, advance(sums, index * NR))


@standalone
def run_gemm(operands: IntPtr, task: int, scratch: FloatPtr) -> None:
    """Computes one task of a `Gemm`."""
    op = read_gemm(operands)
    row_block, column_block = divmod(task, ceil_div(op.num_panels, op.panels_per_task))
    row = row_block * op.mc
    end_row = min(row + op.mc, op.m)
    first_panel = column_block * op.panels_per_task
    end_panel = min(first_panel + op.panels_per_task, op.num_panels)
    has_gemv = op.weight_format not in (FLOAT32, COMPRESSED_BFLOAT16) and not op.has_bfloat16_inputs
    if end_row - row == 1 and has_gemv:
        while first_panel + GEMV_PANELS <= end_panel:
            _multiply_token(op, first_panel, row, scratch)
            for index in range(GEMV_PANELS):
                epilogue(op, advance(scratch, index * NR), row, 1, first_panel + index)
            first_panel += GEMV_PANELS
    for panel_index in range(first_panel, end_panel):
        if op.weight_format >= INT8:
            _multiply_integer_panel(op, panel_index, row, end_row, scratch)
        else:
            _multiply_panel(op, panel_index, row, end_row, scratch)
