"""Finds a checkpoint's quantization settings, wherever its quantizer left them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_METHOD_OF_FIELD = {
    "load_in_4bit": "bitsandbytes",
    "config_groups": "compressed-tensors",
    "desc_act": "gptq",
    "w_bit": "awq",
}
"""For settings that name no method, the method that each field implies."""


def find_quantization_config(
    config: Mapping[str, Any], read_json: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """Returns the settings with a `quant_method`, or {}. `read_json` reads a file beside config.json."""
    found = _in_config(config) or _in_files(read_json)
    if not found:
        return {}
    implied = (method for field, method in _METHOD_OF_FIELD.items() if field in found)
    method = found.get("quant_method") or next(implied, "mlx" if "quantization" in config else "")
    method = str(method).lower().replace("compressed_tensors", "compressed-tensors")
    if method == "gptq":
        # The copy in config.json may lack `checkpoint_format`.
        found = read_json("quantize_config.json") | found
    return found | {"quant_method": method}


def auto_gptq_file_name(config: Mapping[str, Any]) -> str | None:
    """Returns the name that AutoGPTQ gives the weight file for these settings, if they are GPTQ's."""
    if config.get("quant_method") != "gptq":
        return None
    default = f"gptq_model-{config.get('bits')}bit-{config.get('group_size')}g"
    return Path(f"{config.get('model_file_base_name') or default}.safetensors").name


def _in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    text_config = config.get("text_config")
    candidates = (
        config.get("quantization_config"),
        text_config.get("quantization_config") if isinstance(text_config, dict) else None,
        config.get("compression_config"),
        config.get("quantization"),
    )
    return next((each for each in candidates if each and isinstance(each, dict)), {})


def _in_files(read_json: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    if found := read_json("quantize_config.json"):
        return {"quant_method": found.get("method") or "gptq"} | found
    if found := read_json("quant_config.json"):
        return found
    modelopt = read_json("hf_quant_config.json").get("quantization")
    # ModelOpt's FP8 tensors are those of any other FP8 checkpoint.
    if isinstance(modelopt, dict) and modelopt.get("quant_algo") not in (None, "FP8"):
        return {"quant_method": "modelopt"} | modelopt
    return {}
