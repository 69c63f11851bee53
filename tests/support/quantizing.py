"""Quantizes a checkpoint as the real tools do, and saves the weights that those tools dequantize it to."""

import functools
import importlib
import importlib.metadata
import json
import re
import shutil
import sys
import types

import torch
from safetensors.torch import load_file, save_file

from support import format_libraries
from support.models import edit_json


@functools.cache
def _autoawq(module):
    # Its own __init__ files import all that it could ever need.
    root = importlib.metadata.distribution("autoawq").locate_file("awq")
    for package in ("awq", "awq.utils", "awq.modules", "awq.modules.linear"):
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [
            str(root.joinpath(*package.split(".")[1:]))
        ]
    sys.modules.setdefault("awq.utils.utils", types.SimpleNamespace(get_best_device=lambda: "cpu"))
    return importlib.import_module(module)


def nf4(layer, weight, storage=torch.uint8):
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(
        weight.float(), blocksize=64, compress_statistics=True, quant_type="nf4", quant_storage=storage
    )
    stored = {f"{layer}.weight.{name}": each.clone() for name, each in state.as_dict(packed=True).items()}
    # As one row: its AVX-512 kernel can misplace the scales of blocks that cross rows.
    state.shape = torch.Size((1, weight.numel()))
    return stored | {f"{layer}.weight": packed}, functional.dequantize_4bit(packed, state).view_as(weight)


def awq(layer, weight, group=16):
    """In AWQ's format, but rounded to the nearest without its search."""
    groups = weight.float().unflatten(1, (-1, group))
    low = groups.amin(2).clamp(max=0)
    high = groups.amax(2).clamp(min=0)
    scales = ((high - low).clamp(min=1e-4) / 15).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    quantized = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    linear.weight.data = ((quantized - zeros[..., None]) * scales[..., None]).flatten(1)
    packed = _autoawq("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    plain = _autoawq("awq.utils.packing_utils").dequantize_gemm(
        packed.qweight, packed.qzeros, packed.scales.float(), 4, group
    )
    return {f"{layer}.{name}": each for name, each in packed.state_dict().items()}, plain.T


def fp8(layer, weight, block=None):
    height, width = block or (1, weight.shape[1])
    scales = (
        torch.nn.functional.max_pool2d(weight.float().abs()[None], (height, width), ceil_mode=True)[0] / 448
    )
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    quantized = (weight / spread).to(torch.float8_e4m3fn)
    name = "weight_scale_inv" if block else "weight_scale"
    return {f"{layer}.weight": quantized, f"{layer}.{name}": scales}, quantized.float() * spread


METHODS = {
    "nf4": (nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "nf4-as-bfloat16": (
        functools.partial(nf4, storage=torch.bfloat16),
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm", "zero_point": True}),
    "fp8": (fp8, {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    "fp8-blocks": (
        functools.partial(fp8, block=(16, 32)),
        {"quant_method": "fp8", "weight_block_size": [16, 32]},
    ),
}

_GPTQ = {
    "gptq": {},
    "gptq-act-order": {"desc_act": True, "sym": False},
    "gptq-v2": {"sym": False, "version": 2},
    "gptq-int8": {"bits": 8, "group": -1, "desc_act": True},
    "gptq-int8-act-order": {"bits": 8, "sym": False, "desc_act": True},
}
_COMPRESSED_TENSORS = {
    "w4a16": {"actorder": "weight"},
    "w4a16-asym": {"sym": False},
    "w4a16-channel": {"sym": False, "group": None},
    "w4a16-act-order": {"actorder": "group", "sym": False},
    "w8a16": {"bits": 8, "sym": False},
    "w8a8": {"bits": 8, "group": None, "inputs": "dynamic"},
    "w8a8-static": {"bits": 8, "group": None, "inputs": "static", "strategy": "tensor", "sym": False},
}
INTEGER_METHODS = (*_GPTQ, *_COMPRESSED_TENSORS)
"""Further methods, whose configs and tensors both come from `format_libraries`."""


def method_of(name, **options):
    """Returns a method's function from (layer, weight) to (tensors, dequantized weight), and its config."""
    if name in _GPTQ:
        options = _GPTQ[name] | options
        return functools.partial(format_libraries.gptq, **options), format_libraries.gptq_config(**options)
    if name in _COMPRESSED_TENSORS:
        options = _COMPRESSED_TENSORS[name] | options
        config = format_libraries.compressed_tensors_config(**options)
        return functools.partial(format_libraries.compressed_tensors, **options), config
    pack, config = METHODS[name]
    return functools.partial(pack, **options), config | ({"group_size": options["group"]} if options else {})


def _quantize_experts(name, tensor, hidden_size, pack, layout):
    """Quantizes a layer's 3-D `gate_up_proj` or `down_proj`, which may be transposed."""
    prefix, projection = name.rsplit(".", 1)
    is_transposed = tensor.shape[2 if projection == "gate_up_proj" else 1] != hidden_size
    matrices = tensor.mT if is_transposed else tensor
    if layout == "stacked":
        results = [pack(name, matrix) for matrix in matrices]
        stored = {
            key.replace(".weight", ""): torch.stack([tensors[key] for tensors, _ in results])
            for key in results[0][0]
            if not key.endswith("weight_shape")
        }
    else:
        parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        results = [
            pack(f"{prefix}.{expert}.{part}", weight)
            for expert, matrix in enumerate(matrices)
            for part, weight in zip(parts, matrix.chunk(len(parts)), strict=True)
        ]
        stored = {key: each for tensors, _ in results for key, each in tensors.items()}
    plain = torch.cat([weight for _, weight in results]).view(matrices.shape)
    return stored, plain.mT if is_transposed else plain


def quantize(source, folder, method, skip="$^", experts=None, **options):
    """Returns the quantized and the dequantized folder. `skip` is a regex for layers to leave alone.

    Experts in 3-D tensors are left alone too, unless `experts` is "separate" (a layer each) or "stacked".
    """
    pack, config = method_of(method, **options)
    packed = {}
    plain = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if (
            tensor.dim() == 2
            and name.endswith(".weight")
            and not re.search(rf"embed|lm_head|\.gate\.|{skip}", name)
        ):
            stored, tensor = pack(name.removesuffix(".weight"), tensor)
            packed |= stored
        elif experts and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            hidden_size = json.loads((source / "config.json").read_text())["text_config"]["hidden_size"]
            stored, tensor = _quantize_experts(name, tensor, hidden_size, pack, experts)
            packed |= stored
        else:
            packed[name] = tensor
        plain[name] = tensor.contiguous()
    for name, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    edit_json(folder / "packed/config.json", quantization_config=config)
    return folder / "packed", folder / "plain"
