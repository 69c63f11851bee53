"""The memory that the tensors of a quantized layer take once they are loaded, from their headers alone."""

import math
import re

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.quantization_schemes import integer_schemes

_FACTOR = re.compile(r"(.+?)[._](scales|scale_inv|scale|qzeros|zero_point|g_idx)")
"""Splits a tensor's name into a layer (AWQ, GPTQ) or a parameter (the others), and what it holds for that."""
_ROW_PARALLEL = re.compile(r"\.(o|out|down)_proj(\.weight)?$")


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
