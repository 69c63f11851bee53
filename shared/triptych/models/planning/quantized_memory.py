"""The memory that the tensors of a quantized layer take once they are loaded, from their headers alone."""

import math
import re

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.quantization_schemes import integer_schemes
from triptych.core.kv_cache_spec import cdiv

_CODES = ("qweight", "weight_packed")
_SCALES = ("scales", "weight_scale")
_ZERO_POINTS = ("qzeros", "weight_zero_point")
_GROUP_INDICES = ("g_idx", "weight_g_idx")
_ROW_PARALLEL = re.compile(r"\.(o|out|down)_proj$")


def num_quantized_weights(name: str, checkpoint: Checkpoint) -> int:
    """Returns the number of weights whose codes a tensor holds, which is 0 for any other tensor."""
    tensor = checkpoint.tensors[name]
    layer, _, suffix = name.rpartition(".")
    if suffix in _CODES:
        return 8 * tensor.nbytes // _num_bits(layer, checkpoint)
    if f"{name}.absmax" in checkpoint.tensors:
        return 2 * tensor.nbytes
    return tensor.numel if tensor.dtype in ("I8", "F8_E4M3") and suffix not in _ZERO_POINTS else 0


def factor_bytes(name: str, checkpoint: Checkpoint, tp_size: int) -> int | None:
    """Returns the loaded size of scales, zero points or an activation order, or None for any other tensor.

    Scales and zero points become a float32 for each group of each output.
    """
    tensors = checkpoint.tensors
    layer, _, suffix = name.rpartition(".")
    if suffix == "absmax":
        return 4 * tensors[name].numel
    if suffix.endswith("_scale_inv"):
        return 4 * _num_scales(name, name.removesuffix("_scale_inv"), checkpoint)
    if suffix not in _SCALES + _ZERO_POINTS + _GROUP_INDICES:
        return None

    schemes = integer_schemes(checkpoint.quantization_config)
    is_reordered = any(scheme.has_activation_order for scheme in schemes)
    if suffix in _GROUP_INDICES:
        return 8 * tensors[name].numel if is_reordered else 0
    if suffix in _ZERO_POINTS and schemes and all(scheme.is_symmetric for scheme in schemes):
        return 0
    if scales := tensors.get(f"{layer}.scales"):
        num_factors = scales.numel
    else:
        codes_name = f"{layer}.weight_packed" if f"{layer}.weight_packed" in tensors else f"{layer}.weight"
        num_factors = _num_scales(f"{layer}.weight_scale", codes_name, checkpoint)
    # Under activation order, every rank's share of the inputs needs all the groups.
    num_copies = tp_size if is_reordered and _ROW_PARALLEL.search(layer) else 1
    return 4 * num_factors * num_copies


def _num_scales(scales_name: str, codes_name: str, checkpoint: Checkpoint) -> int:
    """Returns the number of scales once loaded, when every output has its own."""
    scales = checkpoint.tensors.get(scales_name)
    codes = checkpoint.tensors.get(codes_name)
    if scales is None or codes is None:
        return 0
    num_groups = scales.shape[-1] if len(scales.shape) > 1 else 1
    return math.prod(codes.shape[:-1]) * num_groups


def _num_bits(layer: str, checkpoint: Checkpoint) -> int:
    """Returns the width of the codes in a layer's int32 words. If in doubt it is 4, which plans for more."""
    tensors = checkpoint.tensors
    qzeros = tensors.get(f"{layer}.qzeros")
    scales = tensors.get(f"{layer}.scales")
    if qzeros and scales:
        return 8 if 4 * qzeros.numel >= scales.numel else 4
    packed = tensors.get(f"{layer}.weight_packed")
    scales = tensors.get(f"{layer}.weight_scale")
    if packed is None or scales is None:
        return 4
    possible = []
    for scheme in integer_schemes(checkpoint.quantization_config):
        in_features = 32 * packed.shape[-1] // scheme.num_bits
        if scales.shape[1:] in ((), (cdiv(in_features, scheme.group_size or in_features),)):
            possible.append(scheme.num_bits)
    return min(possible, default=4)
