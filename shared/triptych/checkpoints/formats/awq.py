"""Reads AWQ's GEMM layout, which is transposed, with its codes packed along the outputs."""

import torch
from torch import Tensor

from triptych.checkpoints.config import ConfigInt
from triptych.checkpoints.formats.integers import INT32, GroupFactors
from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import WeightReader
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.quantization import Weight

_PACK_FACTOR = 8
"""Number of 4-bit codes in one int32."""
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
"""Bit offset within an int32 of the code of each of eight consecutive outputs."""
_DEFAULT_GROUP_SIZE = 128


def read_awq(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads a layer's `qweight`, `qzeros` and `scales`."""
    config = reader.checkpoint.quantization_config
    group_size = config.get("group_size") or config.get("q_group_size") or _DEFAULT_GROUP_SIZE
    if group_size < 0:
        group_size = shard.in_features
    else:
        group_size = ConfigInt(group_size, f"quantization_config.group_size = {group_size}")
    num_groups = shard.in_features // group_size
    packed_width = shard.out_features // _PACK_FACTOR

    qweight = reader.read(f"{layer}.qweight", (shard.in_features, packed_width), INT32)
    qzeros = reader.read(f"{layer}.qzeros", (num_groups, packed_width), INT32)
    scales = reader.read(f"{layer}.scales", (num_groups, shard.out_features))
    if reader.is_dry_run:
        return shard.placeholder()

    factors = GroupFactors(group_size, scales[:, shard.rows].T, _unpack(qzeros, shard.rows))
    return factors.apply(_unpack(qweight[shard.columns], shard.rows), 4, shard)


def _unpack(packed: Tensor, rows: slice) -> Tensor:
    """Unpacks int32 [n, out_features / 8] into signed codes, int8 [num_rows, n], of the outputs in `rows`."""
    first, num_skipped = divmod(rows.start, _PACK_FACTOR)
    end = cdiv(rows.stop, _PACK_FACTOR)
    packed = packed[:, first:end].T
    nibbles = [((packed >> shift) & 0xF).char() for shift in _SHIFTS]
    codes = torch.stack(nibbles, dim=1).flatten(0, 1)
    num_rows = rows.stop - rows.start
    return codes[num_skipped : num_skipped + num_rows] - 8
