"""Products over packed weights and over groups of experts, and what follows any product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.kernels.cuda.packing import DeviceLinear
from triptych.kernels.cuda.pieces import (
    Block,
    Number,
    Pointer,
    find_tile,
    most_tiles,
    padded_counts,
    widen_fp8,
)
from triptych.kernels.interface import Activation

_GELU, _GELU_TANH = tl.constexpr(int(Activation.GELU)), tl.constexpr(int(Activation.GELU_TANH))
_SWIGLU, _QUICK_GELU = tl.constexpr(int(Activation.SWIGLU)), tl.constexpr(int(Activation.QUICK_GELU))
_GEGLU_TANH = tl.constexpr(int(Activation.GEGLU_TANH))
_FEW_ROWS = 16


@triton.jit
def _finish(
    sums: Block,
    targets: Block,
    live: Block,
    bias: Pointer,
    first_bias: Number,
    LINES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`targets` are the starts of the output's rows, and LINES is the number of the weight's."""
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    if bias is not None:
        sums += tl.load(bias + first_bias + columns, columns < LINES, 0.0).to(tl.float32)
    if ACTIVATION == _SWIGLU or ACTIVATION == _GEGLU_TANH:  # noqa: SIM109
        gates, values = tl.split(tl.reshape(sums, (HEIGHT, WIDTH // 2, 2)))
        if ACTIVATION == _SWIGLU:
            y = gates * tl.sigmoid(gates) * values
        else:
            y = gates * tl.sigmoid(1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)) * values
        places = tl.program_id(1) * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        inside = live & (places < LINES // 2)
    else:
        y, places, inside = sums, columns, live & (columns < LINES)
    if ACTIVATION == _GELU:
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == _GELU_TANH:
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == _QUICK_GELU:
        y *= tl.sigmoid(1.702 * y)
    if ADD:
        y += tl.load(targets + places, inside, 0.0).to(tl.float32)
    tl.store(targets + places, y, inside)


@triton.jit(do_not_specialize=["count"])
def _finish_plain(
    sums: Pointer,
    out: Pointer,
    out_stride: Number,
    bias: Pointer,
    count: Number,
    LINES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(sums + rows * LINES + columns, (rows < count) & (columns < LINES), 0.0).to(tl.float32)
    _finish(values, out + rows * out_stride, rows < count, bias, 0, LINES, ACTIVATION, ADD, HEIGHT, WIDTH)


@triton.jit
def _weights(
    weight: Pointer,
    scales: Pointer,
    offsets: Pointer,
    table: Pointer,
    lines: Block,
    exist: Block,
    start: Number,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> Block:
    """STEP inputs of some lines of a weight, unpacked."""
    inputs = start + tl.arange(0, STEP)[None, :]
    inside = exist & (inputs < DEPTH)
    if BITS == 4:
        pairs = start // 2 + tl.arange(0, STEP // 2)[None, :]
        both = tl.load(weight + lines * ((DEPTH + 1) // 2) + pairs, exist & (pairs < (DEPTH + 1) // 2), 0)
        codes = tl.interleave(both & 15, both >> 4).to(tl.int32)
        values = codes.to(tl.float32) if table is None else tl.load(table + codes)
    elif BITS == 8:
        values = widen_fp8(tl.load(weight + lines * DEPTH + inputs, inside, 0))
    else:
        values = tl.load(weight + lines * DEPTH + inputs, inside, 0.0)
    if BITS != 0:
        first_group = lines * ((DEPTH + GROUP - 1) // GROUP)
        if GROUP % STEP == 0 or GROUP >= DEPTH:
            groups, known = first_group + start // GROUP, exist
        else:
            groups, known = first_group + inputs // GROUP, inside
        values *= tl.load(scales + groups, known, 0.0)
        if offsets is not None:
            values += tl.load(offsets + groups, known, 0.0)
    return values


@triton.jit(do_not_specialize=["count"])
def _product(
    x: Pointer,
    x_stride: Number,
    out: Pointer,
    out_stride: Number,
    weight: Pointer,
    scales: Pointer,
    offsets: Pointer,
    table: Pointer,
    bias: Pointer,
    counts: Pointer,
    count: Number,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    COUNTS: tl.constexpr,
) -> None:
    """`count` is that of the rows or, with `counts`, of the layers that each take so many of them."""
    if counts is None:
        layer, first, end = 0, tl.program_id(0) * HEIGHT, count
    else:
        layer, first, end = find_tile(counts, count, HEIGHT, COUNTS)
    if first < end:
        rows = first.to(tl.int64) + tl.arange(0, HEIGHT)[:, None]
        own = tl.program_id(1).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[:, None]
        lines, sums = layer * LINES + own, tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(0, DEPTH, STEP):
            inputs = start + tl.arange(0, STEP)[None, :]
            left = tl.load(x + rows * x_stride + inputs, (rows < end) & (inputs < DEPTH), 0.0)
            right = _weights(
                weight, scales, offsets, table, lines, own < LINES, start, DEPTH, BITS, GROUP, STEP
            )
            sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
        targets = out + rows * out_stride
        _finish(sums, targets, rows < end, bias, layer * LINES, LINES, ACTIVATION, ADD, HEIGHT, WIDTH)


def multiply(x: Tensor, layer: DeviceLinear, out: Tensor, add: bool, counts: Tensor | None = None) -> None:
    """With `counts`, `layer` is the first of as many adjoining ones."""
    if counts is None and not layer.bits:
        _multiply_plain(x, layer, out, add)
        return
    rows, lines, layers = len(x), len(layer.weight), 1 if counts is None else len(counts)
    is_few = rows <= _FEW_ROWS * layers or x.dtype == torch.float32
    height, width, step = (_FEW_ROWS, 32, 64) if is_few else (64, 128, 64)
    tiles = triton.cdiv(rows, height) if counts is None else most_tiles(rows, layers, height)
    _product[tiles, triton.cdiv(lines, width)](
        *(x, x.stride(0), out, out.stride(0)),
        *(layer.weight, layer.scales, layer.offsets, layer.table, layer.bias),
        *(counts, rows if counts is None else layers),
        *(lines, layer.in_features, layer.bits, layer.group, int(layer.activation), add),
        *(height, width, step, padded_counts(layers)),
        num_warps=4 if is_few else 8,
        # With a scale for each weight, reading ahead would outgrow the shared memory.
        num_stages=1 if layer.bits and layer.group % step and layer.group < layer.in_features else 3,
    )


def _multiply_plain(x: Tensor, layer: DeviceLinear, out: Tensor, add: bool) -> None:
    weight, bias = layer.weight.T, layer.bias
    if layer.activation or (add and bias is not None):
        (rows, lines), height, width = (sums := x @ weight).shape, 8, 256
        _finish_plain[triton.cdiv(rows, height), triton.cdiv(lines, width)](
            sums, out, out.stride(0), bias, rows, lines, int(layer.activation), add, height, width
        )
    elif add:
        out.addmm_(x, weight)
    elif bias is None:
        torch.mm(x, weight, out=out)
    else:
        torch.addmm(bias, x, weight, out=out)
