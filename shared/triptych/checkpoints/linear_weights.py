"""Reads a linear layer's weight, or one rank's shard of it: unquantized, AWQ, bitsandbytes or FP8."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triptych.checkpoints.config import ConfigInt
from triptych.checkpoints.weights import WeightReader
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.quantization import QuantizedWeight, Weight

_UINT8 = ("U8",)
_INT32 = ("I32",)
_FP8 = ("F8_E4M3",)

_AWQ_PACK_FACTOR = 8
"""Number of 4-bit codes in one int32."""
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
"""Bit offset within an int32 of the code of each of eight consecutive outputs."""
_AWQ_DEFAULT_GROUP_SIZE = 128

_BNB_BLOCK_SIZES = (64, 32, 128, 256, 512, 1024, 2048, 4096)
"""The possible numbers of weights that share one scale. The first is bitsandbytes' default."""
_BNB_NESTED_BLOCK_SIZE = 256
"""Number of scales that share one second-level scale under double quantization."""
_BNB_STORAGE_BYTES = {"U8": 1, "I8": 1, "BF16": 2, "F16": 2, "F32": 4}
"""Bytes per element of each dtype that the packed codes may be stored as (`bnb_4bit_quant_storage`)."""

_FP8_DEFAULT_BLOCK_SHAPE = (128, 128)


@dataclass(frozen=True)
class Shard:
    """The part of an [out_features, in_features] weight matrix that one tensor-parallel rank loads."""

    out_features: int
    """Number of rows in the whole matrix."""
    in_features: int
    """Number of columns in the whole matrix."""
    rows: slice
    columns: slice

    def align_groups(self, group_size: int) -> tuple[int, Tensor]:
        """Splits quantization groups, if need be, so that one starts at the shard's first column.

        Returns the new group size, and the first column of each of the shard's groups, int64 [num_groups].
        """
        aligned_size = math.gcd(group_size, self.columns.start)
        return aligned_size, torch.arange(self.columns.start, self.columns.stop, aligned_size)

    def placeholder(self) -> Tensor:
        """Returns zeros of the shard's shape that take no memory, for a dry run."""
        return torch.zeros(()).expand(self.out_features, self.in_features)[self.rows, self.columns]


def read_weight(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads a shard of the weight of the linear layer named `layer`.

    The format is detected from the layer's own tensors, so a checkpoint may mix formats.
    """
    if reader.has(f"{layer}.qweight"):
        return _read_awq(reader, layer, shard)
    if reader.has(f"{layer}.weight.absmax"):
        return _read_bitsandbytes(reader, f"{layer}.weight", shard)
    stored = reader.checkpoint.tensors.get(f"{layer}.weight")
    if stored and stored.dtype in _FP8:
        return _read_fp8(reader, layer, shard)
    weight = reader.read(f"{layer}.weight", (shard.out_features, shard.in_features))
    return weight[shard.rows, shard.columns]


def _read_awq(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads AWQ's GEMM layout, which is transposed, and in which weight = (code - zero) * scale."""
    config = reader.checkpoint.quantization_config
    group_size = config.get("group_size") or config.get("q_group_size") or _AWQ_DEFAULT_GROUP_SIZE
    if group_size < 0:
        group_size = shard.in_features
    else:
        group_size = ConfigInt(group_size, f"quantization_config.group_size = {group_size}")
    num_groups = shard.in_features // group_size
    packed_width = shard.out_features // _AWQ_PACK_FACTOR

    qweight = reader.read(f"{layer}.qweight", (shard.in_features, packed_width), _INT32)
    qzeros = reader.read(f"{layer}.qzeros", (num_groups, packed_width), _INT32)
    scales = reader.read(f"{layer}.scales", (num_groups, shard.out_features))
    if reader.is_dry_run:
        return shard.placeholder()

    aligned_size, group_starts = shard.align_groups(group_size)
    group_indices = group_starts // group_size
    codes = _unpack_awq(qweight[shard.columns], shard.rows)
    zeros = _unpack_awq(qzeros[group_indices], shard.rows)
    scales = scales[group_indices, shard.rows].T.float()
    code_values = torch.arange(16.0)
    offsets = -scales * zeros
    return QuantizedWeight(codes, code_values, aligned_size, scales, offsets)


def _unpack_awq(packed: Tensor, rows: slice) -> Tensor:
    """Unpacks int32 [n, out_features / 8] into the uint8 codes [num_rows, n] of the outputs in `rows`."""
    first, num_skipped = divmod(rows.start, _AWQ_PACK_FACTOR)
    end = cdiv(rows.stop, _AWQ_PACK_FACTOR)
    packed = packed[:, first:end].T
    nibbles = [((packed >> shift) & 0xF).byte() for shift in _AWQ_SHIFTS]
    codes = torch.stack(nibbles, dim=1).flatten(0, 1)
    num_rows = rows.stop - rows.start
    return codes[num_skipped : num_skipped + num_rows]


def _read_bitsandbytes(reader: WeightReader, name: str, shard: Shard) -> Weight:
    """Reads a 4-bit bitsandbytes weight (NF4 or FP4), in which weight = quant_map[code] * absmax.

    The blocks that share an absmax run over the flattened matrix, so they may cross the ends of rows.
    """
    tensors = reader.checkpoint.tensors
    numel = shard.out_features * shard.in_features
    block_size = _infer_bnb_block_size(numel, num_blocks=tensors[f"{name}.absmax"].numel)

    storage_dtype = tensors[name].dtype if reader.has(name) else "U8"
    num_packed_bytes = (numel + 1) // 2
    packed_length = num_packed_bytes // _BNB_STORAGE_BYTES.get(storage_dtype, 1)
    packed = reader.read(name, (packed_length, 1), tuple(_BNB_STORAGE_BYTES))
    quant_map = reader.read(f"{name}.quant_map", (16,))
    absmax = _read_bnb_absmax(reader, name, num_blocks=cdiv(numel, block_size))
    if reader.is_dry_run:
        return shard.placeholder()

    # The shard's rows, as a range of the flattened matrix.
    start = shard.rows.start * shard.in_features
    end = shard.rows.stop * shard.in_features
    codes = _unpack_bnb(packed, start, end).view(-1, shard.in_features)

    # A group of this size crosses the end of neither a block nor a row.
    group_size = math.gcd(block_size, shard.in_features)
    aligned_size, group_starts = shard.align_groups(group_size)
    row_starts = torch.arange(start, end, shard.in_features)
    block_indices = (row_starts[:, None] + group_starts) // block_size
    scales = absmax.float()[block_indices]
    return QuantizedWeight(codes[:, shard.columns], quant_map.float(), aligned_size, scales)


def _infer_bnb_block_size(numel: int, num_blocks: int) -> int:
    """Returns the block size that divides `numel` weights into `num_blocks`, or the default if none does."""
    for block_size in _BNB_BLOCK_SIZES:
        if cdiv(numel, block_size) == num_blocks:
            return block_size
    return _BNB_BLOCK_SIZES[0]


def _read_bnb_absmax(reader: WeightReader, name: str, num_blocks: int) -> Tensor:
    """Reads the scale of each block, [num_blocks], dequantizing the scales if they are quantized too."""
    tensors = reader.checkpoint.tensors
    state_name = f"{name}.quant_state.bitsandbytes__fp4"
    if not reader.has(state_name):
        state_name = f"{name}.quant_state.bitsandbytes__nf4"
    state_shape = tensors[state_name].shape if reader.has(state_name) else ()
    quant_state_json = reader.read(state_name, state_shape, _UINT8)
    if not reader.has(f"{name}.nested_absmax"):
        return reader.read(f"{name}.absmax", (num_blocks,))

    codes = reader.read(f"{name}.absmax", (num_blocks,), _UINT8)
    num_nested_blocks = cdiv(tensors[f"{name}.absmax"].numel, _BNB_NESTED_BLOCK_SIZE)
    nested_absmax = reader.read(f"{name}.nested_absmax", (num_nested_blocks,))
    nested_quant_map = reader.read(f"{name}.nested_quant_map", (256,))
    if reader.is_dry_run:
        return codes
    offset: float = json.loads(quant_state_json.numpy().tobytes())["nested_offset"]
    nested_scales = nested_absmax.repeat_interleave(_BNB_NESTED_BLOCK_SIZE)[:num_blocks]
    return nested_quant_map[codes.int()] * nested_scales + offset


def _unpack_bnb(packed: Tensor, start: int, end: int) -> Tensor:
    """Unpacks the 4-bit codes from `start` to `end` into uint8 [end - start]. High nibbles come first."""
    packed_bytes = packed.view(torch.uint8).view(-1, 1)
    packed_bytes = packed_bytes[start // 2 : (end + 1) // 2]
    codes = torch.cat([packed_bytes >> 4, packed_bytes & 0xF], dim=1).view(-1)
    num_skipped = start % 2
    return codes[num_skipped : num_skipped + end - start]


def _read_fp8(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads an FP8 (e4m3) weight that has one scale per tensor, per output channel or per block."""
    weight = reader.read(f"{layer}.weight", (shard.out_features, shard.in_features), _FP8)
    scale_name = f"{layer}.weight_scale"
    if not reader.has(scale_name):
        scale_name = f"{layer}.weight_scale_inv"

    block_rows, block_columns = _fp8_block_shape(reader.checkpoint.quantization_config)
    scale_shape: tuple[int, ...] = (
        cdiv(shard.out_features, block_rows),
        cdiv(shard.in_features, block_columns),
    )
    stored = reader.checkpoint.tensors.get(scale_name)
    if stored and stored.shape != scale_shape and stored.numel in (1, shard.out_features):
        # A per-tensor or per-channel scale covers a block that is as wide as the matrix.
        block_rows = shard.out_features // stored.numel
        block_columns = shard.in_features
        scale_shape = stored.shape
    block_scales = reader.read(scale_name, scale_shape)
    if reader.is_dry_run:
        return shard.placeholder()

    block_scales = block_scales.float().view(cdiv(shard.out_features, block_rows), -1)
    aligned_size, group_starts = shard.align_groups(block_columns)
    row_blocks = torch.arange(shard.rows.start, shard.rows.stop) // block_rows
    column_blocks = group_starts // block_columns
    scales = block_scales[row_blocks[:, None], column_blocks]
    codes = weight.view(torch.uint8)[shard.rows, shard.columns]
    return QuantizedWeight(codes, None, aligned_size, scales)


def _fp8_block_shape(quantization_config: dict[str, Any]) -> Sequence[int]:
    """Returns the (rows, columns) that share an FP8 scale, from an fp8 or a compressed-tensors config."""
    candidates = [quantization_config.get("weight_block_size")]
    for group in (quantization_config.get("config_groups") or {}).values():
        weights_config = group.get("weights") or {}
        candidates.append(weights_config.get("block_structure"))
    for candidate in candidates:
        if isinstance(candidate, list):
            return candidate
    return _FP8_DEFAULT_BLOCK_SHAPE
