"""Packing of weights into the panels that `gemm` reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.cpu import compression, gemm
from triptych.kernels.cpu.command_buffer import Operation
from triptych.kernels.cpu.memory import Arena
from triptych.kernels.cpu.pack_weights import COMPRESS_SCRATCH_FLOATS, CompressWeight, PackWeight
from triptych.kernels.cpu.target import CAN_UPCAST_FLOAT16, COMPRESSES_BFLOAT16, LANES, NR
from triptych.kernels.interface import Activation, Linear
from triptych.kernels.quantization import CodeType, QuantizedWeight, Weight, concat_weights

_WEIGHT_FORMATS = {torch.float32: gemm.FLOAT32, torch.bfloat16: gemm.BFLOAT16, torch.float16: gemm.FLOAT16}
_MAX_COMPRESSED_FRACTION = 0.85
"""The largest fraction of the uncompressed size at which compression pays for decompressing."""
_PANELS_PER_CHUNK = 4
"""The number of quantized panels packed at a time, few enough to stay in the CPU cache."""
_INT4_VALUES = torch.arange(-8.0, 8.0).roll(8)
"""The value of each 4-bit pattern in two's complement."""

Run = Callable[[Operation, int, int], None]
"""run(operation, num_tasks, scratch_floats) computes an operation at once."""
Parts = list[Tensor] | QuantizedWeight
"""An [out_features, in_features] weight: plain matrices of one dtype that are stacked, or a quantized one."""


@dataclass(frozen=True)
class PackedLinear(Linear):
    """A linear layer whose `weight` holds consecutive panels, and whose `bias` is [num_panels, NR]."""

    weight_format: int
    """One of the formats in `gemm`."""
    panel_offsets: Tensor
    """int64 [num_panels + 1] The byte offset of each panel, followed by that of the end."""
    base_exponent: int = 0
    """The base exponent of compressed panels."""
    code_type: int = 0
    """The `CodeType` of quantized panels."""
    table: Tensor | None = None
    """float32 [16] The values of 4-bit codes."""
    group_size: int = 0
    """The number of inputs that share a scale, in quantized panels."""
    num_groups: int = 0
    """The number of scales that an output has, in quantized panels."""
    group_indices: Tensor | None = None
    """int64 [in_features] The group of each input, under activation order."""
    has_offsets: bool = False
    """Whether quantized panels hold offsets as well as scales."""
    is_rotated: bool = False
    """Whether integer panels hold rotated weights, so that the inputs must be rotated too."""
    input_scales: Tensor | None = None
    """float32 [padded_width] The factors on the inputs of integer panels, which undo `column_scales`."""
    has_bfloat16_inputs: bool = False
    """Whether the inputs are rounded to bfloat16, for the CPU's instruction that multiplies those."""

    @property
    def input_scales_address(self) -> int:
        """The address of `input_scales`, or 0 without them."""
        return 0 if self.input_scales is None else self.input_scales.data_ptr()

    @property
    def is_integer(self) -> bool:
        """Whether the layer's inputs are rounded to 8 bits, and multiplied as integers."""
        return self.weight_format >= gemm.INT8


def as_parts(weight: Weight | list[Weight]) -> Parts:
    """Returns the argument of `Kernels.pack` as parts. Plain weights of one dtype are not copied."""
    weights = weight if isinstance(weight, list) else [weight]
    plain = [each for each in weights if isinstance(each, Tensor)]
    if len({each.dtype for each in plain}) == 1:
        return plain
    joined = concat_weights(weights)
    return [joined] if isinstance(joined, Tensor) else joined


def shape_of(weight: Parts) -> tuple[int, int]:
    """Returns the numbers of a weight's rows and columns."""
    parts = weight if isinstance(weight, list) else [weight]
    [in_features] = {part.shape[1] for part in parts}
    return sum(part.shape[0] for part in parts), in_features


def pack(
    weight: Parts,
    bias: Tensor | None,
    activation: Activation,
    *,
    small_batch: bool,
    in_bfloat16: bool,
    arena: Arena,
    run: Run,
) -> PackedLinear:
    """Packs a weight into `arena`, in the smallest format that is exact.

    With `in_bfloat16`, a weight that is not quantized is rounded to that instead, and so are its inputs.
    """
    num_rows, in_features = shape_of(weight)
    num_panels = cdiv(num_rows, NR)
    num_projections = 2 if activation.is_gated else 1
    make_layer = partial(
        PackedLinear,
        bias=pack_bias(bias, num_projections),
        activation=activation,
        in_features=in_features,
        out_features=num_rows // num_projections,
    )

    if isinstance(weight, QuantizedWeight):
        panels, panel_offsets = _store_panels(_quantized_panels(weight, num_projections), num_panels, arena)
        table = None if weight.table is None else weight.table.clone()
        return make_layer(
            weight=panels,
            weight_format=gemm.QUANTIZED,
            panel_offsets=panel_offsets,
            code_type=weight.code_type,
            table=_INT4_VALUES if weight.code_type == CodeType.INT4 else table,
            group_size=weight.group_size,
            num_groups=weight.scales.shape[1],
            group_indices=None if weight.group_indices is None else weight.group_indices.long(),
            has_offsets=weight.offsets is not None,
        )

    has_bfloat16_inputs = in_bfloat16 and in_features % 2 == 0
    make_layer = partial(make_layer, has_bfloat16_inputs=has_bfloat16_inputs)
    dtype = torch.bfloat16 if has_bfloat16_inputs else _smallest_exact_dtype(weight)
    parts = [with_contiguous_rows(part.to(dtype)) for part in weight]
    zeros = torch.zeros(in_features, dtype=dtype)
    rows = as_panels(row_addresses(parts), num_projections)
    rows = rows.masked_fill(rows == 0, zeros.data_ptr())
    if dtype == torch.bfloat16:
        rows = pair_columns(rows[None]).contiguous()
    panel_bytes = NR * in_features * dtype.itemsize

    can_compress = (
        COMPRESSES_BFLOAT16 and dtype == torch.bfloat16 and in_features % compression.QUAD_ROWS == 0
    )
    if small_batch and can_compress:
        base_exponent = compression.choose_base_exponent(sample_rows(parts, 64).view(torch.uint16).numpy())
        panel_sizes = torch.empty(num_panels, dtype=torch.int64)
        dry_run = CompressWeight(
            rows=rows.data_ptr(),
            width=in_features,
            base_exponent=base_exponent,
            panel_sizes=panel_sizes.data_ptr(),
            is_dry_run=True,
            panels=0,
            panel_offsets=0,
        )
        run(dry_run, num_panels, COMPRESS_SCRATCH_FLOATS)
        panel_offsets = functional.pad(panel_sizes.cumsum(0), (1, 0))
        num_bytes = int(panel_offsets[-1])
        if num_bytes <= _MAX_COMPRESSED_FRACTION * num_panels * panel_bytes:
            panels = arena.allocate(num_bytes // 2, torch.uint16)
            compress = dry_run._replace(
                is_dry_run=False, panels=panels.data_ptr(), panel_offsets=panel_offsets.data_ptr()
            )
            run(compress, num_panels, COMPRESS_SCRATCH_FLOATS)
            return make_layer(
                weight=panels,
                weight_format=gemm.COMPRESSED_BFLOAT16,
                panel_offsets=panel_offsets,
                base_exponent=base_exponent,
            )

    panels = arena.allocate(num_panels * in_features * NR, dtype).view(num_panels, in_features, NR)
    run(PackWeight(rows.data_ptr(), in_features, dtype.itemsize, panels.data_ptr()), num_panels, 0)
    panel_offsets = torch.arange(num_panels + 1) * panel_bytes
    return make_layer(weight=panels, weight_format=_WEIGHT_FORMATS[dtype], panel_offsets=panel_offsets)


def with_contiguous_rows(matrix: Tensor) -> Tensor:
    """Returns a matrix as it is if each row's elements are adjacent, and otherwise a copy."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def row_addresses(parts: Sequence[Tensor]) -> Tensor:
    """Returns the address of each row of stacked matrices, as int64. The caller must keep them alive."""
    return torch.cat(
        [part.data_ptr() + torch.arange(len(part)) * part.stride(0) * part.itemsize for part in parts]
    )


def pack_bias(bias: Tensor | None, num_projections: int) -> Tensor | None:
    """Returns a bias as float32 [num_panels, NR]."""
    return None if bias is None else as_panels(bias.float(), num_projections)


def as_panels(vector: Tensor, num_projections: int) -> Tensor:
    """Returns a value for each output as [num_panels, NR], in the order of `split_into_panels`."""
    return next(split_into_panels(vector, num_projections, panels_per_chunk=len(vector)))


def pair_columns(panels: Tensor) -> Tensor:
    """Reorders the last axis, of NR, so that each column is followed by the one LANES further on."""
    return torch.unflatten(panels, 2, (-1, 2, LANES)).transpose(3, 4).flatten(2)


def _store_panels(chunks: Iterable[Tensor], num_panels: int, arena: Arena) -> tuple[Tensor, Tensor]:
    """Copies chunks of equally sized panels into `arena`. Returns the panels and their byte offsets."""
    panels = torch.empty(0)
    num_stored = 0
    for chunk in chunks:
        if num_stored == 0:
            memory = arena.allocate(num_panels * chunk[0].numel(), chunk.dtype)
            panels = memory.view(num_panels, *chunk.shape[1:])
        panels[num_stored : num_stored + len(chunk)] = chunk
        num_stored += len(chunk)
    return panels, torch.arange(num_panels + 1) * panels[0].nbytes


def _quantized_panels(weight: QuantizedWeight, num_projections: int) -> Iterator[Tensor]:
    """Yields a quantized weight as uint8 chunks of [num_panels, panel_bytes], laid out for `dequantize`."""
    tensors = [tensor for tensor in (weight.scales, weight.offsets, weight.codes) if tensor is not None]
    chunk_iterators = [split_into_panels(tensor, num_projections) for tensor in tensors]
    for chunks in zip(*chunk_iterators, strict=True):
        *scales_and_offsets, codes = [chunk.transpose(1, 2) for chunk in chunks]
        if weight.code_type.is_4bit:
            low, high = codes.unflatten(2, (-1, 2, LANES)).unbind(3)
            codes = low & 0xF | high << 4
        sections = [
            tensor.contiguous().flatten(1).view(torch.uint8) for tensor in (*scales_and_offsets, codes)
        ]
        yield torch.cat(sections, dim=1)


def sample_rows(parts: Sequence[Tensor], max_rows: int) -> Tensor:
    """Returns up to `max_rows` evenly spaced rows of stacked matrices."""
    step = cdiv(sum(map(len, parts)), max_rows)
    samples = []
    num_rows_before = 0
    for part in parts:
        samples.append(part[-num_rows_before % step :: step])
        num_rows_before += len(part)
    return torch.cat(samples)


def _smallest_exact_dtype(parts: Sequence[Tensor]) -> torch.dtype:
    """Returns a 16-bit type that holds every value of `parts` exactly, or else float32.

    Many float32 checkpoints, Whisper's among them, hold 16-bit values, and half the bytes is twice as fast.
    """
    candidates = (torch.bfloat16, torch.float16) if CAN_UPCAST_FLOAT16 else (torch.bfloat16,)
    for dtype in candidates:
        if parts[0].dtype == dtype:
            return dtype
        if parts[0].dtype == torch.float32 and all(_fits_exactly(part, dtype) for part in parts):
            return dtype
    return torch.float32


def _fits_exactly(weight: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(rows.to(dtype).float(), rows) for rows in weight.split(256))


def split_into_panels(
    tensor: Tensor, num_projections: int, panels_per_chunk: int = _PANELS_PER_CHUNK
) -> Iterator[Tensor]:
    """Yields an [out_features, ...] tensor as chunks of [num_panels, NR, ...], padded with zeros.

    With two stacked projections (gate and up), each fills half of every panel.
    """
    width = NR // num_projections
    split_projections = [rows.split(panels_per_chunk * width) for rows in tensor.chunk(num_projections)]
    for projections in zip(*split_projections, strict=True):
        padding = tensor.new_zeros(-len(projections[0]) % width, *tensor.shape[1:])
        padded = [torch.cat([rows, padding]).unflatten(0, (-1, width)) for rows in projections]
        yield torch.cat(padded, dim=1)
