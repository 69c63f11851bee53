"""compressed-tensors and GPTQModel as oracles: each packs a layer, and says what weights that stands for.

Weights are rounded to the nearest, without calibration, and an activation order is a random one.
The libraries are kept out of site-packages, so that neither transformers nor the server can depend on them.
"""

import builtins
import functools
import importlib
import re
import sys
import types
import zlib
from pathlib import Path
from unittest import mock

import torch

SOURCE = Path(sys.prefix) / "oracles"


@functools.cache
def _compressed_tensors():
    with mock.patch.object(sys, "path", [*sys.path, str(SOURCE)]):
        library = importlib.import_module("compressed_tensors")
    # It warns at every layer that activation order is deprecated.
    sys.modules["loguru"].logger.disable(library.__name__)
    return library


def _run_gptqmodel_file(path, modules):
    """Runs one file of GPTQModel. Its other files and their GPU stack are mocks, unless in `modules`."""

    def import_or_mock(name, scope=None, local_scope=None, fromlist=(), level=0):
        if level or name in ("accelerate", "pcre"):
            return modules.get(name) or mock.MagicMock()
        return builtins.__import__(name, scope, local_scope, fromlist)

    module = types.ModuleType(__name__)
    module.__builtins__ = vars(builtins) | {"__import__": import_or_mock}
    exec((SOURCE / "gptqmodel" / path).read_text(), vars(module))
    return module


@functools.cache
def _gptqmodel():
    planar = _run_gptqmodel_file("utils/planar_packing.py", {})
    qlinear = _run_gptqmodel_file("nn_modules/qlinear/__init__.py", {"utils.planar_packing": planar})

    class QuantLinear(qlinear.PackableQuantLinear):
        # Only its subclasses declare these.
        validate = classmethod(lambda cls, **_: (True, None))
        dequant_dtype = torch.int16

    return QuantLinear, _run_gptqmodel_file("utils/model.py", {"nn_modules.qlinear": qlinear})


def _group_indices(layer, in_features, group_size, is_reordered):
    # As after calibration, layers with the same input have the same order.
    seed = zlib.crc32(re.sub(r"\.([qkv]|gate|up)_proj$", "", layer).encode())
    order = torch.randperm(in_features, generator=torch.Generator().manual_seed(seed))
    inputs = order if is_reordered else torch.arange(in_features)
    return (inputs // group_size).int()


def _group_ranges(weight, g_idx):
    """Returns the least and the greatest weight of each group, or 0, as two [out_features, num_groups]."""
    zeros = torch.zeros(len(weight), int(g_idx.max()) + 1)
    index = g_idx.long().expand_as(weight)
    return zeros.scatter_reduce(1, index, weight, "amin"), zeros.scatter_reduce(1, index, weight, "amax")


def gptq_config(bits=4, group=16, sym=True, desc_act=False, version=1):
    return {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "sym": sym,
        "desc_act": desc_act,
        "checkpoint_format": "gptq" if version == 1 else "gptq_v2",
    }


def gptq(layer, weight, bits=4, group=16, sym=True, desc_act=False, version=1):
    """Returns the tensors that GPTQModel saves for a layer, and its dequantized weight."""
    quant_linear, conversions = _gptqmodel()
    out_features, in_features = weight.shape
    g_idx = _group_indices(layer, in_features, in_features if group == -1 else group, desc_act)
    low, high = _group_ranges(weight.float(), g_idx)
    if sym:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low).clamp(min=1e-3) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(0, 2**bits - 1)

    module = quant_linear(
        bits=bits,
        group_size=group,
        desc_act=desc_act,
        sym=sym,
        in_features=in_features,
        out_features=out_features,
        bias=False,
        pack_dtype=torch.int32,
        backend=None,
        adapter=None,
        enable_wf_unsqueeze=True,
    )
    module.pack_original(types.SimpleNamespace(weight=weight.float()), scales, zeros, g_idx)
    stored_scales = module.scales
    module.scales = stored_scales.float()
    plain = module.dequantize_weight().T
    if version == 1:
        conversions.convert_gptq_v2_to_v1_format_module(module, module)
    stored = {"qweight": module.qweight, "qzeros": module.qzeros, "scales": stored_scales, "g_idx": g_idx}
    return {f"{layer}.{name}": each.contiguous() for name, each in stored.items()}, plain


def _scheme(bits=4, group=16, sym=True, actorder=None, inputs=None, strategy=None):
    """Returns a config group. `inputs` is None, "static" or "dynamic"."""
    strategy = strategy or ("group" if group else "channel")
    weights = {"num_bits": bits, "group_size": group, "symmetric": sym, "strategy": strategy}
    is_dynamic = inputs == "dynamic"
    activations = {"num_bits": 8, "dynamic": is_dynamic, "strategy": "token" if is_dynamic else "tensor"}
    return _compressed_tensors().quantization.QuantizationScheme(
        targets=["Linear"],
        weights=weights | {"actorder": actorder},
        input_activations=activations | {"symmetric": is_dynamic} if inputs else None,
        format="int-quantized" if inputs else "pack-quantized",
    )


def compressed_tensors_config(*groups, **options):
    """Returns the config of one scheme, or of several that are each given as a dict of options."""
    schemes = {f"group_{index}": _scheme(**each) for index, each in enumerate(groups or [options])}
    formats = {scheme.format for scheme in schemes.values()}
    config = _compressed_tensors().quantization.QuantizationConfig(
        config_groups=schemes,
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    return config.model_dump(mode="json")


def compressed_tensors(layer, weight, **options):
    """Returns the tensors that compressed-tensors saves for a layer, and its dequantized weight."""
    library = _compressed_tensors()
    scheme = _scheme(**options)
    is_reordered = options.get("actorder") == "group"
    g_idx = _group_indices(layer, weight.shape[1], scheme.weights.group_size or weight.shape[1], is_reordered)
    low, high = _group_ranges(weight.float(), g_idx)
    if scheme.weights.strategy == "tensor":
        low, high = low.min().view(1), high.max().view(1)
    scales, zeros = library.quantization.utils.calculate_qparams(low, high, scheme.weights)
    state = {"weight": weight.float(), "weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
    if is_reordered:
        state["weight_g_idx"] = g_idx
    if options.get("inputs") == "static":
        state |= {
            "input_scale": torch.tensor([0.05]),
            "input_zero_point": torch.tensor([3], dtype=torch.int8),
        }

    compressor = library.BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state, scheme)
    plain = compressor.decompress(stored, scheme)["weight"]
    stored["weight_scale"] = stored["weight_scale"].bfloat16()
    return {f"{layer}.{name}": each.contiguous() for name, each in stored.items()}, plain
