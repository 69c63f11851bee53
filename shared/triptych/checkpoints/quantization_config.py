"""Reads a checkpoint's quantization method, and checks `--quantization` against it."""

import json

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError

_METHOD_ALIASES = {"awq_marlin": "awq", "compressed-tensors": "fp8", "none": None}
"""The method meant by each value of `--quantization` that is not itself the name of a method."""


def quantizes_at_load(checkpoint: Checkpoint, flag: str | None) -> bool:
    """Returns whether unquantized weights are to be converted to FP8 as they load.

    `flag` is the value of `--quantization`. Raises `StartupError` if it contradicts the checkpoint, or if the
    checkpoint's own method is not supported.
    """
    stored_method = _stored_method(checkpoint)
    requested_method = _METHOD_ALIASES.get(flag, flag) if flag else None
    if requested_method is None or requested_method == stored_method:
        return False
    if stored_method:
        problem = f"is {stored_method}; give that, or no flag"
    elif flag == "fp8":
        return True
    else:
        problem = "is not quantised; only fp8 can be applied at load"
    raise StartupError(f"--quantization is {flag}, but {checkpoint.folder} {problem}")


def _stored_method(checkpoint: Checkpoint) -> str | None:
    """Returns "bitsandbytes", "awq", "fp8", or None for unquantized weights. Raises for any other method."""
    config = checkpoint.quantization_config
    if not config:
        return None
    method = config.get("quant_method") or None
    if method is None and "load_in_4bit" in config:
        method = "bitsandbytes"

    if method == "bitsandbytes" and config.get("load_in_4bit"):
        return "bitsandbytes"
    if method == "awq":
        version = str(config.get("version") or "gemm").lower()
        if config.get("bits", 4) == 4 and version == "gemm":
            return "awq"
    if method == "fp8":
        return "fp8"
    if method == "compressed-tensors" and config.get("format") in ("float-quantized", "naive-quantized"):
        return "fp8"

    details = {name: config[name] for name in ("bits", "version", "format", "load_in_8bit") if name in config}
    raise StartupError(
        f"{checkpoint.folder} is quantised with {method} {json.dumps(details)}; "
        "supported: 4-bit bitsandbytes, 4-bit AWQ (GEMM) and FP8"
    )
