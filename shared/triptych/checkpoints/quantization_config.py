"""Which quantization a checkpoint declares, and whether the flag agrees."""

import json

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError

_SPELLINGS = {"awq_marlin": "awq", "compressed-tensors": "fp8", "none": None}


def quantizes_at_load(checkpoint: Checkpoint, flag: str | None) -> bool:
    stored, asked = _declared(checkpoint), _SPELLINGS.get(flag or "none", flag)
    if asked and (asked != stored if stored else flag != "fp8"):
        remedy = (
            f"is {stored}; give that, or no flag"
            if stored
            else "is not quantised; only fp8 can be applied at load"
        )
        raise StartupError(f"--quantization is {flag}, but {checkpoint.folder} {remedy}")
    return bool(asked and not stored)


def _declared(checkpoint: Checkpoint) -> str | None:
    if not (settings := checkpoint.quantization_config):
        return None
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings else None)
    match method:
        case "bitsandbytes" if settings.get("load_in_4bit"):
            return "bitsandbytes"
        case "awq" if (
            settings.get("bits", 4) == 4 and str(settings.get("version") or "gemm").lower() == "gemm"
        ):
            return "awq"
        case "fp8":
            return "fp8"
        case "compressed-tensors" if settings.get("format") in ("float-quantized", "naive-quantized"):
            return "fp8"
    details = {
        name: settings[name] for name in ("bits", "version", "format", "load_in_8bit") if name in settings
    }
    raise StartupError(
        f"{checkpoint.folder} is quantised with {method} {json.dumps(details)}; "
        "supported: 4-bit bitsandbytes, 4-bit AWQ (GEMM) and FP8"
    )
