"""The memory that the tensors of a quantized layer take once they are loaded, from their headers alone."""

import math
import re

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.quantization_schemes import integer_schemes

_FACTOR = re.compile(r"(.+?)[._](scales|scale_inv|scale|qzeros|zero_point|g_idx)")
"""Splits a tensor's name into a layer (AWQ, GPTQ) or a parameter (the others), and what it holds for that."""
_ROW_PARALLEL = re.compile(r"\.(o|out|down)_proj(\.weight)?$")
_UNPACKED_AT_LOAD = re.compile(r"\.weight\.(nested_|quant_state)")
"""The tensors of bitsandbytes that only serve to read a weight's scales."""
_INTEGER_BITS_PER_WEIGHT = {8: 8.25, 4: 4.5}
"""A code and its share of a 16-bit scale, by the width of the code."""
_ZERO_POINT_BITS_PER_WEIGHT = 0.5


def num_quantized_weights(name: str, checkpoint: Checkpoint) -> int:
    """Returns the number of weights whose codes a tensor holds, which is 0 for any other tensor."""
    tensor = checkpoint.tensors[name]
    if name.endswith((".qweight", "_packed")):
        return 8 * tensor.nbytes // _num_bits(name, checkpoint)
    if f"{name}.absmax" in checkpoint.tensors:
        return 2 * tensor.nbytes
    return tensor.numel if tensor.dtype in ("I8", "F8_E4M3") and not name.endswith("_zero_point") else 0


def factor_bytes(name: str, checkpoint: Checkpoint, tp_size: int) -> int | None:
    """Returns the loaded size of scales, zero points or an activation order, or None for any other tensor.

    Scales and zero points become a float32 for each group of each output.
    """
    if name.endswith(".absmax"):
        return 4 * checkpoint.tensors[name].numel
    if _UNPACKED_AT_LOAD.search(name):
        return 0
    match = _FACTOR.fullmatch(name)
    num_scales = match and _num_scales(match[1], checkpoint)
    if not match or not num_scales:
        return None
    owner, kind = match.groups()
    schemes = integer_schemes(checkpoint.quantization_config)
    is_reordered = any(scheme.has_activation_order for scheme in schemes)
    if kind == "g_idx":
        return 8 * checkpoint.tensors[name].numel if is_reordered else 0
    if kind in ("qzeros", "zero_point") and schemes and all(scheme.is_symmetric for scheme in schemes):
        return 0
    # Under activation order, every rank's share of the inputs needs all the groups.
    num_copies = tp_size if is_reordered and _ROW_PARALLEL.search(owner) else 1
    return 4 * num_scales * num_copies


def integer_bytes(name: str, checkpoint: Checkpoint, num_bits: int) -> int:
    """Returns the size of a linear layer's weight, with its scales, for integer products of `num_bits`."""
    num_weights = num_quantized_weights(name, checkpoint)
    if not num_weights:
        return int(checkpoint.tensors[name].numel * _INTEGER_BITS_PER_WEIGHT[num_bits] / 8)
    has_4bit_codes = num_weights > checkpoint.tensors[name].nbytes
    if num_bits == 4 and has_4bit_codes and keeps_4bit_codes(checkpoint):
        is_symmetric = all(scheme.is_symmetric for scheme in integer_schemes(checkpoint.quantization_config))
        is_awq = checkpoint.quantization_config.get("quant_method") == "awq"
        zero_point_bits = 0 if is_symmetric and not is_awq else _ZERO_POINT_BITS_PER_WEIGHT
        return int(num_weights * (_INTEGER_BITS_PER_WEIGHT[4] + zero_point_bits) / 8)
    return int(num_weights * _INTEGER_BITS_PER_WEIGHT[8] / 8)


def keeps_4bit_codes(checkpoint: Checkpoint) -> bool:
    """Returns whether `--quantization int4` can multiply the checkpoint's own codes."""
    config = checkpoint.quantization_config
    if config.get("quant_method") == "awq":
        return True
    schemes = [scheme for scheme in integer_schemes(config) if scheme.num_bits == 4]
    is_usable = [not scheme.has_activation_order and (scheme.group_size or 0) % 32 == 0 for scheme in schemes]
    return bool(schemes) and all(is_usable)


def _num_scales(owner: str, checkpoint: Checkpoint) -> int:
    """Returns the number of a layer's or a parameter's scales once loaded, when every output has its own."""
    tensors = checkpoint.tensors
    if scales := tensors.get(f"{owner}.scales"):
        return scales.numel
    scales = tensors.get(f"{owner}_scale") or tensors.get(f"{owner}_scale_inv")
    codes = tensors.get(f"{owner}_packed") or tensors.get(owner)
    if scales is None or codes is None:
        return 0
    num_groups = scales.shape[-1] if len(scales.shape) > 1 else 1
    return math.prod(codes.shape[:-1]) * num_groups


def _num_bits(name: str, checkpoint: Checkpoint) -> int:
    """Returns the width of the codes in a tensor of int32 words. In doubt it is 4, which plans for more."""
    tensors = checkpoint.tensors
    layer = name.removesuffix(".qweight")
    if qzeros := tensors.get(f"{layer}.qzeros"):
        return 8 if 4 * qzeros.numel >= _num_scales(layer, checkpoint) else 4
    *rows, num_words = tensors[name].shape
    num_scales = _num_scales(name.removesuffix("_packed"), checkpoint)
    possible = [
        scheme.num_bits
        for scheme in integer_schemes(checkpoint.quantization_config)
        if math.prod(rows) * scheme.num_groups(32 * num_words // scheme.num_bits) == num_scales
    ]
    return min(possible, default=4)
