"""Reads GPTQ weights, which are transposed, with their codes packed along the inputs."""

from torch import Tensor

from triptych.checkpoints.formats.integers import INT32, GroupFactors, activation_order, unpack_signed
from triptych.checkpoints.quantization_schemes import IntegerScheme, find_gptq_scheme
from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import WeightReader
from triptych.kernels.quantization import Weight

_ONE_IN_EVERY_FIELD = {4: 0x11111111, 8: 0x01010101}


def read_gptq(reader: WeightReader, layer: str, shard: Shard) -> Weight:
    """Reads a layer's `qweight`, `qzeros`, `scales` and, if it has one, `g_idx`."""
    scheme = find_gptq_scheme(reader.checkpoint, layer, shard.in_features)
    group_size = scheme.group_size or shard.in_features
    num_groups = scheme.num_groups(shard.in_features)
    qweight_shape = (scheme.num_words(shard.in_features), shard.out_features)
    qweight = reader.read(f"{layer}.qweight", qweight_shape, INT32)
    qzeros = reader.read(f"{layer}.qzeros", (num_groups, scheme.num_words(shard.out_features)), INT32)
    scales = reader.read(f"{layer}.scales", (num_groups, shard.out_features))
    g_idx_name = f"{layer}.g_idx"
    g_idx = None
    if reader.has(g_idx_name) or scheme.has_activation_order:
        g_idx = reader.read(g_idx_name, (shard.in_features,), ("I32", "I64"))
    if reader.is_dry_run:
        return shard.placeholder()

    if g_idx is not None:
        g_idx = activation_order(g_idx_name, g_idx, scheme)
    zero_points = _zero_points(qzeros, scheme, shard)
    factors = GroupFactors(group_size, scales[:, shard.rows].T, zero_points, g_idx)
    codes = unpack_signed(qweight[:, shard.rows].T, scheme.num_bits, shard.columns)
    return factors.apply(codes, scheme.num_bits, shard)


def _zero_points(qzeros: Tensor, scheme: IntegerScheme, shard: Shard) -> Tensor | None:
    """Returns the signed zero points of a shard's rows, [num_rows, num_groups], or None if symmetric."""
    as_v2 = unpack_signed(qzeros, scheme.num_bits, shard.rows).T
    # Version 1 stores each one less. GPTQModel subtracts from whole words, so a 0 borrows from the next.
    as_v1 = unpack_signed(qzeros + _ONE_IN_EVERY_FIELD[scheme.num_bits], scheme.num_bits, shard.rows).T
    if scheme.is_symmetric and not (as_v1.any() and as_v2.any()):
        # The zero point is the middle code, even if the config names the wrong version.
        return None
    return as_v1 if scheme.is_gptq_v1 else as_v2
