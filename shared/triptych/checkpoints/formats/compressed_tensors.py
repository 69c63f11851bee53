"""Reads compressed-tensors' integer weights: "pack-quantized" (W4A16, W8A16) and "int-quantized" (W8A8)."""

from torch import Tensor

from triptych.checkpoints.formats.integers import INT32, GroupFactors, activation_order, unpack_signed
from triptych.checkpoints.quantization_schemes import IntegerScheme, find_scheme
from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import FLOAT_DTYPES, WeightReader
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.quantization import Weight

INT8 = ("I8",)
_UNSET_GROUP = -1
"""What fills a `weight_g_idx` that was saved without ever being computed."""


def read_pack_quantized(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads a layer whose `weight_packed` holds codes of 4 or 8 bits, packed along the inputs."""
    scheme = find_scheme(reader.checkpoint, layer, shard.in_features)
    packed_shape = (shard.out_features, scheme.num_words(shard.in_features))
    packed = reader.read(f"{layer}.weight_packed", packed_shape, INT32)
    factors = _read_factors(reader, layer, scheme, shard)
    if factors is None:
        return shard.placeholder()
    codes = unpack_signed(packed[shard.rows], scheme.num_bits, shard.columns)
    return factors.apply(codes, scheme.num_bits, shard)


def read_int_quantized(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads a layer whose `weight` is int8. The scale of its inputs is unused, as they are not quantized."""
    scheme = find_scheme(reader.checkpoint, layer, shard.in_features)
    codes = reader.read(f"{layer}.weight", (shard.out_features, shard.in_features), INT8)
    factors = _read_factors(reader, layer, scheme, shard)
    if factors is None:
        return shard.placeholder()
    return factors.apply(codes[shard.rows, shard.columns], 8, shard)


def _read_factors(
    reader: WeightReader, layer: str, scheme: IntegerScheme, shard: Shard
) -> GroupFactors | None:
    """Reads a layer's scales, zero points and activation order. A dry run only checks them, and gets None."""
    group_size = scheme.group_size or shard.in_features
    num_groups = cdiv(shard.in_features, group_size)
    shape: tuple[int, ...] = (shard.out_features, num_groups)
    stored_scale = reader.checkpoint.tensors.get(f"{layer}.weight_scale")
    if stored_scale and not scheme.group_size and stored_scale.numel in (1, shard.out_features):
        # One scale for the tensor, or for each output, which writers shape in several ways.
        shape = stored_scale.shape
    scales = reader.read(f"{layer}.weight_scale", shape)
    zero_points = _read_zero_points(reader, f"{layer}.weight_zero_point", scheme, shape)
    g_idx_name = f"{layer}.weight_g_idx"
    g_idx = None
    if reader.has(g_idx_name) or scheme.has_activation_order:
        g_idx = reader.read(g_idx_name, (shard.in_features,), ("I32", "I64"))
    if reader.is_dry_run:
        return None

    def shard_rows(factors: Tensor) -> Tensor:
        return factors.reshape(-1, num_groups).expand(shard.out_features, -1)[shard.rows]

    if g_idx is not None and (g_idx == _UNSET_GROUP).all():
        g_idx = None
    if g_idx is not None:
        is_declared = scheme.has_activation_order
        g_idx = activation_order(g_idx_name, g_idx, group_size, num_groups, is_declared=is_declared)
    if zero_points is None or (scheme.is_symmetric and not zero_points.any()):
        return GroupFactors(group_size, shard_rows(scales), None, g_idx)
    return GroupFactors(group_size, shard_rows(scales), shard_rows(zero_points), g_idx)


def _read_zero_points(
    reader: WeightReader, name: str, scheme: IntegerScheme, shape: tuple[int, ...]
) -> Tensor | None:
    """Reads signed zero points of `shape`, which may be packed along the outputs, or returns None."""
    stored = reader.checkpoint.tensors.get(name)
    if stored is None and scheme.is_symmetric:
        return None
    if stored is None or stored.dtype not in INT32 or len(shape) != 2:
        return reader.read(name, shape, INT8 + FLOAT_DTYPES)
    out_features, num_groups = shape
    packed = reader.read(name, (scheme.num_words(out_features), num_groups), INT32)
    return None if reader.is_dry_run else unpack_signed(packed.T, scheme.num_bits, slice(0, out_features)).T
