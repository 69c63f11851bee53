"""A linear layer's weight, or a share of it, in whichever format its own tensors show."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from triptych.checkpoints.config import Size
from triptych.checkpoints.weights import WeightReader
from triptych.kernels.quantization import QuantizedWeight, Weight

_AWQ_SHIFTS = [0, 16, 4, 20, 8, 24, 12, 28]
"""Where each of eight neighbouring outputs lies in its word."""
_NF4_BLOCKS, _NESTED_BLOCK, _FP8_BLOCK = (64, 32, 128, 256, 512, 1024, 2048, 4096), 256, 128
_BYTES, _WORDS, _FP8 = ("U8",), ("I32",), ("F8_E4M3",)
_STORAGE_BYTES = {"U8": 1, "I8": 1, "BF16": 2, "F16": 2, "F32": 4}


@dataclass(frozen=True)
class Shard:
    """Some rows and columns of an [outputs, inputs] matrix."""

    outputs: int
    inputs: int
    rows: slice
    columns: slice

    def group_starts(self, group: int) -> tuple[int, Tensor]:
        """The largest groups that the share's edge does not cut, and the column at which each starts."""
        group = math.gcd(group, self.columns.start)
        return group, torch.arange(self.columns.start, self.columns.stop, group)

    def placeholder(self) -> Tensor:
        return torch.zeros(()).expand(self.outputs, self.inputs)[self.rows, self.columns]


def read_weight(reader: WeightReader, layer: str, share: Shard) -> Weight:
    stored = reader.checkpoint.tensors.get(f"{layer}.weight")
    if reader.has(f"{layer}.qweight"):
        return _read_awq(reader, layer, share)
    if reader.has(f"{layer}.weight.absmax"):
        return _read_bitsandbytes(reader, f"{layer}.weight", share)
    if stored and stored.dtype in _FP8:
        return _read_fp8(reader, layer, share)
    return reader.read(f"{layer}.weight", (share.outputs, share.inputs))[share.rows, share.columns]


def _read_awq(reader: WeightReader, layer: str, share: Shard) -> Weight:
    settings = reader.checkpoint.quantization_config
    size = settings.get("group_size") or settings.get("q_group_size") or 128
    size = share.inputs if size < 0 else Size(size, f"quantization_config.group_size = {size}")
    groups = share.inputs // size
    words = reader.read(f"{layer}.qweight", (share.inputs, share.outputs // 8), _WORDS)
    zeros = reader.read(f"{layer}.qzeros", (groups, share.outputs // 8), _WORDS)
    scales = reader.read(f"{layer}.scales", (groups, share.outputs))
    if reader.is_dry_run:
        return share.placeholder()

    def unpack(packed: Tensor) -> Tensor:
        first, skipped = divmod(share.rows.start, 8)
        packed = packed[:, first : -(-share.rows.stop // 8)].T
        codes = torch.stack([(packed >> shift & 15).byte() for shift in _AWQ_SHIFTS], dim=1)
        return codes.flatten(0, 1)[skipped:][: share.rows.stop - share.rows.start]

    group, starts = share.group_starts(size)
    scales = scales[starts // size, share.rows].T.float()
    return QuantizedWeight(
        unpack(words[share.columns]),
        torch.arange(16.0),
        group,
        scales,
        -scales * unpack(zeros[starts // size]),
    )


def _read_bitsandbytes(reader: WeightReader, name: str, share: Shard) -> Weight:
    """Its blocks run over the flattened matrix, across the ends of rows."""
    tensors, count = reader.checkpoint.tensors, share.outputs * share.inputs
    blocks = tensors[f"{name}.absmax"].count
    size = next((each for each in _NF4_BLOCKS if -(-count // each) == blocks), _NF4_BLOCKS[0])
    # The bytes may be stored as any type (bnb_4bit_quant_storage).
    kind = tensors[name].dtype if reader.has(name) else "U8"
    pairs = reader.read(name, ((count + 1) // 2 // _STORAGE_BYTES.get(kind, 1), 1), tuple(_STORAGE_BYTES))
    table = reader.read(f"{name}.quant_map", (16,))
    state_name = f"{name}.quant_state.bitsandbytes__"
    state_name += "fp4" if reader.has(state_name + "fp4") else "nf4"
    state = reader.read(state_name, tensors[state_name].shape if reader.has(state_name) else (), _BYTES)
    if reader.has(f"{name}.nested_absmax"):
        codes = reader.read(f"{name}.absmax", (-(-count // size),), _BYTES)
        outer = reader.read(f"{name}.nested_absmax", (-(-blocks // _NESTED_BLOCK),))
        values = reader.read(f"{name}.nested_quant_map", (256,))
        if reader.is_dry_run:
            return share.placeholder()
        offset = json.loads(state.numpy().tobytes())["nested_offset"]
        scales = values[codes.int()] * outer.repeat_interleave(_NESTED_BLOCK)[:blocks] + offset
    else:
        scales = reader.read(f"{name}.absmax", (-(-count // size),))
        if reader.is_dry_run:
            return share.placeholder()

    start, end = share.rows.start * share.inputs, share.rows.stop * share.inputs
    pairs = pairs.view(torch.uint8).view(-1, 1)[start // 2 : (end + 1) // 2]
    codes = (
        torch.cat([pairs >> 4, pairs & 15], dim=1).view(-1)[start % 2 :][: end - start].view(-1, share.inputs)
    )
    group, starts = share.group_starts(math.gcd(size, share.inputs))
    places = torch.arange(start, end, share.inputs)[:, None] + starts
    return QuantizedWeight(codes[:, share.columns], table.float(), group, scales.float()[places // size])


def _fp8_block(settings: dict[str, Any]) -> Sequence[int]:
    groups = (settings.get("config_groups") or {}).values()
    blocks = [
        settings.get("weight_block_size"),
        *((each.get("weights") or {}).get("block_structure") for each in groups),
    ]
    return next((each for each in blocks if isinstance(each, list)), (_FP8_BLOCK, _FP8_BLOCK))


def _read_fp8(reader: WeightReader, layer: str, share: Shard) -> Weight:
    codes = reader.read(f"{layer}.weight", (share.outputs, share.inputs), _FP8)
    name = f"{layer}.weight_scale" + ("" if reader.has(f"{layer}.weight_scale") else "_inv")
    stored = reader.checkpoint.tensors.get(name)
    height, width = _fp8_block(reader.checkpoint.quantization_config)
    shape: tuple[int, ...] = (-(-share.outputs // height), -(-share.inputs // width))
    if stored and stored.shape != shape and stored.count in (1, share.outputs):
        height, width, shape = share.outputs // stored.count, share.inputs, stored.shape
    scales = reader.read(name, shape)
    if reader.is_dry_run:
        return share.placeholder()
    group, starts = share.group_starts(width)
    rows = torch.arange(share.rows.start, share.rows.stop) // height
    scales = scales.float().view(-(-share.outputs // height), -1)[rows[:, None], starts // width]
    return QuantizedWeight(codes.view(torch.uint8)[share.rows, share.columns], None, group, scales)
