"""Reads FP8 (e4m3) weights, which have one scale per tensor, per output channel or per block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import WeightReader
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.quantization import CodeType, QuantizedWeight, Weight

FP8 = ("F8_E4M3",)
_DEFAULT_BLOCK_SHAPE = (128, 128)


def read_fp8(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads a layer's `weight`, and its `weight_scale` or `weight_scale_inv`."""
    weight = reader.read(f"{layer}.weight", (shard.out_features, shard.in_features), FP8)
    scale_name = f"{layer}.weight_scale"
    if not reader.has(scale_name):
        scale_name = f"{layer}.weight_scale_inv"

    block_rows, block_columns = fp8_block_shape(reader.checkpoint.quantization_config)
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
    return shard_fp8(weight, block_scales, (block_rows, block_columns), shard)


def shard_fp8(weight: Tensor, block_scales: Tensor, block_shape: tuple[int, int], shard: Shard) -> Weight:
    """Returns a shard of an FP8 matrix in which blocks of `block_shape` share a scale."""
    block_rows, block_columns = block_shape
    block_scales = block_scales.float().reshape(cdiv(shard.out_features, block_rows), -1)
    aligned_size, group_starts = shard.align_groups(block_columns)
    row_blocks = torch.arange(shard.rows.start, shard.rows.stop) // block_rows
    column_blocks = group_starts // block_columns
    scales = block_scales[row_blocks[:, None], column_blocks]
    codes = weight.view(torch.uint8)[shard.rows, shard.columns]
    return QuantizedWeight(codes, CodeType.FP8, aligned_size, scales)


def fp8_block_shape(quantization_config: dict[str, Any]) -> Sequence[int]:
    """Returns the (rows, columns) that share an FP8 scale, from an fp8 or a compressed-tensors config."""
    candidates = [quantization_config.get("weight_block_size")]
    for group in (quantization_config.get("config_groups") or {}).values():
        weights_config = group.get("weights") or {}
        candidates.append(weights_config.get("block_structure"))
    for candidate in candidates:
        if isinstance(candidate, list):
            return candidate
    return _DEFAULT_BLOCK_SHAPE
