"""Reads bitsandbytes' 4-bit weights, with or without double quantization."""

import json
import math

import torch
from torch import Tensor

from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import WeightReader
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.quantization import CodeType, QuantizedWeight, Weight

_UINT8 = ("U8",)
_BLOCK_SIZES = (64, 32, 128, 256, 512, 1024, 2048, 4096)
"""The possible numbers of weights that share one scale. The first is bitsandbytes' default."""
_NESTED_BLOCK_SIZE = 256
"""Number of scales that share one second-level scale under double quantization."""
_STORAGE_BYTES = {"U8": 1, "I8": 1, "BF16": 2, "F16": 2, "F32": 4}
"""Bytes per element of each dtype that the packed codes may be stored as (`bnb_4bit_quant_storage`)."""


def read_bitsandbytes(reader: WeightReader, name: str, shard: Shard) -> Weight:
    """Reads a 4-bit bitsandbytes weight (NF4 or FP4), in which weight = quant_map[code] * absmax.

    The blocks that share an absmax run over the flattened matrix, so they may cross the ends of rows.
    """
    tensors = reader.checkpoint.tensors
    numel = shard.out_features * shard.in_features
    block_size = _infer_block_size(numel, num_blocks=tensors[f"{name}.absmax"].numel)

    storage_dtype = tensors[name].dtype if reader.has(name) else "U8"
    num_packed_bytes = (numel + 1) // 2
    packed_length = num_packed_bytes // _STORAGE_BYTES.get(storage_dtype, 1)
    packed = reader.read(name, (packed_length, 1), tuple(_STORAGE_BYTES))
    quant_map = reader.read(f"{name}.quant_map", (16,))
    absmax = _read_absmax(reader, name, num_blocks=cdiv(numel, block_size))
    if reader.is_dry_run:
        return shard.placeholder()

    # The shard's rows, as a range of the flattened matrix.
    start = shard.rows.start * shard.in_features
    end = shard.rows.stop * shard.in_features
    codes = _unpack(packed, start, end).view(-1, shard.in_features)

    # A group of this size crosses the end of neither a block nor a row.
    group_size = math.gcd(block_size, shard.in_features)
    aligned_size, group_starts = shard.align_groups(group_size)
    row_starts = torch.arange(start, end, shard.in_features)
    block_indices = (row_starts[:, None] + group_starts) // block_size
    scales = absmax.float()[block_indices]
    return QuantizedWeight(
        codes[:, shard.columns], CodeType.TABLE4, aligned_size, scales, table=quant_map.float()
    )


def _infer_block_size(numel: int, num_blocks: int) -> int:
    """Returns the block size that divides `numel` weights into `num_blocks`, or the default if none does."""
    for block_size in _BLOCK_SIZES:
        if cdiv(numel, block_size) == num_blocks:
            return block_size
    return _BLOCK_SIZES[0]


def _read_absmax(reader: WeightReader, name: str, num_blocks: int) -> Tensor:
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
    num_nested_blocks = cdiv(tensors[f"{name}.absmax"].numel, _NESTED_BLOCK_SIZE)
    nested_absmax = reader.read(f"{name}.nested_absmax", (num_nested_blocks,))
    nested_quant_map = reader.read(f"{name}.nested_quant_map", (256,))
    if reader.is_dry_run:
        return codes
    offset: float = json.loads(quant_state_json.numpy().tobytes())["nested_offset"]
    nested_scales = nested_absmax.repeat_interleave(_NESTED_BLOCK_SIZE)[:num_blocks]
    return nested_quant_map[codes.int()] * nested_scales + offset


def _unpack(packed: Tensor, start: int, end: int) -> Tensor:
    """Unpacks the 4-bit codes from `start` to `end` into uint8 [end - start]. High nibbles come first."""
    packed_bytes = packed.view(torch.uint8).view(-1, 1)
    packed_bytes = packed_bytes[start // 2 : (end + 1) // 2]
    codes = torch.cat([packed_bytes >> 4, packed_bytes & 0xF], dim=1).view(-1)
    num_skipped = start % 2
    return codes[num_skipped : num_skipped + end - start]
