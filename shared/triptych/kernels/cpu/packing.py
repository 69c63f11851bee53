"""Packing of weights into the panels that `gemm` reads, a few at a time to keep peak memory low."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.cpu import compression, gemm
from triptych.kernels.cpu.memory import Arena
from triptych.kernels.cpu.target import CAN_UPCAST_FLOAT16, COMPRESSES_BFLOAT16, LANES, NR
from triptych.kernels.interface import Activation, Linear
from triptych.kernels.quantization import CodeType, QuantizedWeight, Weight

_WEIGHT_FORMATS = {torch.float32: gemm.FLOAT32, torch.bfloat16: gemm.BFLOAT16, torch.float16: gemm.FLOAT16}
_MAX_COMPRESSED_FRACTION = 0.85
"""The largest fraction of the uncompressed size at which compression pays for decompressing."""
_PANELS_PER_CHUNK = 4
"""The number of panels packed at a time, few enough to stay in the CPU cache through all the steps."""
_INT4_VALUES = torch.arange(-8.0, 8.0).roll(8)
"""The value of each 4-bit pattern in two's complement."""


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

    @property
    def is_integer(self) -> bool:
        """Whether the layer's inputs are rounded to 8 bits, and multiplied as integers."""
        return self.weight_format >= gemm.INT8


def pack(
    weight: Weight, bias: Tensor | None, activation: Activation, *, small_batch: bool, arena: Arena
) -> PackedLinear:
    """Packs an [out_features, in_features] weight into `arena`, in the smallest format that is exact."""
    num_rows, in_features = weight.shape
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

    dtype = _smallest_exact_dtype(weight)
    can_compress = (
        COMPRESSES_BFLOAT16 and dtype == torch.bfloat16 and in_features % compression.QUAD_ROWS == 0
    )
    if small_batch and can_compress:
        sample = weight[:: num_rows // 64 + 1].to(dtype)
        base_exponent = compression.choose_base_exponent(_bfloat16_bits(sample))
        chunks = _float_panels(weight, num_projections, dtype)
        max_bytes = _MAX_COMPRESSED_FRACTION * num_panels * NR * in_features * dtype.itemsize
        compressed = _store_compressed_panels(chunks, base_exponent, max_bytes, arena)
        if compressed is not None:
            panels, panel_offsets = compressed
            return make_layer(
                weight=panels,
                weight_format=gemm.COMPRESSED_BFLOAT16,
                panel_offsets=panel_offsets,
                base_exponent=base_exponent,
            )

    panels, panel_offsets = _store_panels(_float_panels(weight, num_projections, dtype), num_panels, arena)
    return make_layer(weight=panels, weight_format=_WEIGHT_FORMATS[dtype], panel_offsets=panel_offsets)


def pack_bias(bias: Tensor | None, num_projections: int) -> Tensor | None:
    """Returns a bias as float32 [num_panels, NR]."""
    return None if bias is None else torch.cat(list(split_into_panels(bias.float(), num_projections)))


def pair_columns(panels: Tensor) -> Tensor:
    """Reorders the last axis, of NR, so that each column is followed by the one LANES further on."""
    return panels.unflatten(2, (-1, 2, LANES)).transpose(3, 4).flatten(2)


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


def _store_compressed_panels(
    chunks: Iterable[Tensor], base_exponent: int, max_bytes: float, arena: Arena
) -> tuple[Tensor, Tensor] | None:
    """Compresses chunks of bfloat16 panels into `arena`.

    Returns the panels and their byte offsets, or None if they would take more than `max_bytes`.
    """
    compressed_chunks = []
    panel_sizes = []
    for chunk in chunks:
        compressed, sizes = compression.compress(_bfloat16_bits(chunk), base_exponent)
        compressed_chunks.append(compressed)
        panel_sizes.append(sizes)
    num_bytes = sum(compressed.nbytes for compressed in compressed_chunks)
    if num_bytes > max_bytes:
        return None
    panels = arena.allocate(num_bytes // 2, torch.uint16)
    np.concatenate(compressed_chunks, out=panels.numpy())
    panel_offsets = np.concatenate([[0], *panel_sizes]).cumsum()
    return panels, torch.from_numpy(panel_offsets)


def _float_panels(weight: Tensor, num_projections: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yields a plain weight as chunks of [num_panels, in_features, NR], in the layout of `microkernel`."""
    for chunk in split_into_panels(weight, num_projections):
        panels = chunk.to(dtype).transpose(1, 2)
        yield pair_columns(panels) if dtype == torch.bfloat16 else panels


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


def _bfloat16_bits(values: Tensor) -> compression.Bfloat16Bits:
    return values.contiguous().view(torch.uint16).numpy()


def _smallest_exact_dtype(weight: Tensor) -> torch.dtype:
    """Returns a 16-bit type that holds every value of `weight` exactly, or else float32.

    Many float32 checkpoints, Whisper's among them, hold 16-bit values, and half the bytes is twice as fast.
    """
    candidates = (torch.bfloat16, torch.float16) if CAN_UPCAST_FLOAT16 else (torch.bfloat16,)
    for dtype in candidates:
        if weight.dtype == dtype:
            return dtype
        if weight.dtype == torch.float32 and _fits_exactly(weight, dtype):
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
