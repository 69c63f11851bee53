"""Refuses the quantization methods that cannot be read, and checks `--quantization` against the others."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.quantization_schemes import gptq_format, integer_schemes, weight_groups
from triptych.core.errors import StartupError
from triptych.core.settings import INTEGER_BITS

_SUPPORTED = (
    "compressed-tensors (W4A16, W8A16, W8A8 and FP8), 4-bit and 8-bit GPTQ, 4-bit AWQ (GEMM), "
    "4-bit bitsandbytes and FP8"
)
_METHODS_OF_FLAG = {
    "auto_awq": ("awq",),
    "auto_gptq": ("gptq",),
    "awq_marlin": ("awq",),
    "gptq_marlin": ("gptq",),
    "moe_wna16": ("awq", "gptq"),
}
"""The methods that each of vLLM's names for a kernel reads. Any other value is itself a method."""
_COMPRESSED_TENSORS_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def load_time_quantization(checkpoint: Checkpoint, flag: str | None) -> str | None:
    """Returns "fp8", "int8" or "int4" if weights are to be converted to that as they load.

    `flag` is the value of `--quantization`. Raises `StartupError` if it contradicts the checkpoint, or if the
    checkpoint's own method is not supported.
    """
    method = _stored_method(checkpoint)
    if flag in INTEGER_BITS:
        return flag
    if flag is None or flag == "none" or method in _METHODS_OF_FLAG.get(flag, (flag,)):
        return None
    config = checkpoint.quantization_config
    is_fp8 = method in ("fp8", "compressed-tensors") and not integer_schemes(config)
    if is_fp8 and config.get("format") != "dense" and flag in ("fp8", "compressed-tensors"):
        return None
    if method == "compressed-tensors" and flag not in ("fp8", "bitsandbytes"):
        problem = (
            "is stored as compressed-tensors, as many checkpoints named AWQ or GPTQ are; "
            "give --quantization compressed-tensors, or no flag"
        )
    elif method:
        problem = f"is {method}; give that, or no flag"
    elif flag == "fp8":
        return flag
    else:
        problem = "is not quantised; only int8, int4 and fp8 can be applied at load"
    raise StartupError(f"--quantization is {flag}, but {checkpoint.name} {problem}")


def describe_quantization(checkpoint: Checkpoint) -> str | None:
    """Says how the weights are stored, as in "gptq (4 bits, groups of 128)", or None if unquantized."""
    method = _stored_method(checkpoint)
    config = checkpoint.quantization_config
    details = []
    for scheme in integer_schemes(config):
        words = [f"{scheme.num_bits} bits"]
        if scheme.group_size:
            words.append(f"groups of {scheme.group_size}")
        if not scheme.is_symmetric:
            words.append("zero points")
        if scheme.has_activation_order:
            words.append("activation order")
        details.append(", ".join(words))
    if any(group.get("input_activations") for group in weight_groups(config)):
        details.append("inputs are quantised only under --quantization int8")
    return f"{method} ({'; '.join(dict.fromkeys(details))})" if details else method


def _stored_method(checkpoint: Checkpoint) -> str | None:
    """Returns the checkpoint's `quant_method`, or None if it has none. Raises if it cannot be read."""
    config = checkpoint.quantization_config
    if not config:
        return None
    try:
        unsupported = _find_unsupported(config)
    except (TypeError, AttributeError) as error:
        raise StartupError(f"{checkpoint.name} has a bad quantization_config: {error}") from None
    if unsupported:
        raise StartupError(f"{checkpoint.name} is quantised with {unsupported}; supported: {_SUPPORTED}")
    method: str = config["quant_method"]
    return method


def _find_unsupported(config: Mapping[str, Any]) -> str | None:
    """Names what cannot be read in a `quantization_config`, if there is anything."""
    method = config.get("quant_method")
    if method == "bitsandbytes":
        return None if config.get("load_in_4bit") else "8-bit bitsandbytes"
    if method == "fp8":
        return None
    if method == "awq":
        bits = config.get("bits") or config.get("w_bit") or 4
        version = config.get("version") or config.get("format") or config.get("checkpoint_format") or "gemm"
        return None if bits == 4 and str(version).lower() == "gemm" else f"{bits}-bit AWQ ({version})"
    if method == "gptq":
        return _find_unsupported_gptq(config) or _find_unsupported_bits(config, "GPTQ")
    if method == "compressed-tensors":
        return _find_unsupported_compressed_tensors(config) or _find_unsupported_bits(config, method)
    algorithm = config.get("quant_algo")
    return f"{method or 'a method that config.json does not name'}{f' ({algorithm})' if algorithm else ''}"


def _find_unsupported_bits(config: Mapping[str, Any], name: str) -> str | None:
    for scheme in integer_schemes(config):
        if scheme.num_bits not in (4, 8):
            return f"{scheme.num_bits}-bit {name}"
    return None


def _find_unsupported_gptq(config: Mapping[str, Any]) -> str | None:
    if gptq_format(config) not in ("gptq", "gptq_v2"):
        return f"GPTQ in the {gptq_format(config)} layout"
    if config.get("pack_dtype") not in (None, "int32"):
        return f"GPTQ packed into {config['pack_dtype']}"
    if config.get("rotation"):
        return f"GPTQ after a {config['rotation']} rotation"
    if config.get("adapter"):
        return "GPTQ with an adapter"
    return None


def _find_unsupported_compressed_tensors(config: Mapping[str, Any]) -> str | None:
    sparse_format = (config.get("sparsity_config") or {}).get("format")
    if sparse_format not in (None, "dense"):
        return f"compressed-tensors in the {sparse_format} format"
    if (config.get("transform_config") or {}).get("config_groups"):
        return "compressed-tensors after transforms (rotations)"
    if config.get("format") not in (*_COMPRESSED_TENSORS_FORMATS, "mixed-precision", "dense", None):
        return f"compressed-tensors in the {config['format']} format"
    for group in weight_groups(config):
        stored_format = group.get("format") or config.get("format")
        if stored_format == "dense":
            return "compressed-tensors, but was saved without being compressed"
        if stored_format not in (*_COMPRESSED_TENSORS_FORMATS, "mixed-precision"):
            return f"compressed-tensors in the {stored_format} format"
        weights = group["weights"]
        number_type = weights.get("type", "int")
        num_bits = weights.get("num_bits", 8)
        if number_type != "int" and (number_type, num_bits) != ("float", 8):
            return f"compressed-tensors of the type {number_type}{num_bits}"
        strategy = weights.get("strategy")
        if strategy not in (None, "tensor", "channel", "group" if number_type == "int" else "block"):
            return f"compressed-tensors of the type {number_type}{num_bits} with {strategy} scales"
    return None
