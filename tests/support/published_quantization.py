"""The `quantization_config` of published checkpoints, from public copies of their config.json.

Each comes with the method and options with which `support.quantizing` writes tensors of its kind. Long ignore
lists are cut to a few entries.
"""


def _compressed_tensors(stored_format, weights, inputs=None, *, ignore, **fields):
    defaults = {"actorder": None, "block_structure": None, "dynamic": False, "observer_kwargs": {}}
    group = {"targets": ["Linear"], "weights": defaults | {"type": "int"} | weights}
    return fields | {
        "quant_method": "compressed-tensors",
        "format": stored_format,
        "config_groups": {"group_0": group | {"input_activations": inputs, "output_activations": None}},
        "ignore": ignore,
        "kv_cache_scheme": None,
        "global_compression_ratio": None,
        "quantization_status": "compressed",
    }


_NO_TRANSFORMS = {"sparsity_config": {}, "transform_config": {}}
_INT4 = {"num_bits": 4, "strategy": "group", "symmetric": True, "scale_dtype": None, "zp_dtype": None}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "damp_percent": 0.01}
_GPTQ |= {"true_sequential": True}

PUBLISHED_QUANTIZATION = {
    "RedHatAI/Qwen3.5-9B-quantized.w4a16": (
        _compressed_tensors(
            "pack-quantized",
            _INT4 | {"group_size": 128, "actorder": "static", "observer": "memoryless_minmax"},
            ignore=["model.language_model.layers.0.linear_attn.in_proj_a", "lm_head", "re:^mtp.*"],
            **_NO_TRANSFORMS,
        ),
        ("w4a16", {"group": 128}),
    ),
    "cyankiwi's Gemma 4 AWQ-4bit": (
        _compressed_tensors(
            "pack-quantized",
            _INT4 | {"group_size": 32, "observer": "mse"},
            ignore=["model.language_model.layers.0.mlp.gate_proj", "lm_head"],
        ),
        ("w4a16", {"group": 32}),
    ),
    "cyankiwi/Qwen3.8-27B-AWQ-INT4": (
        _compressed_tensors(
            "pack-quantized",
            _INT4 | {"group_size": 32, "observer": "mse", "symmetric": False, "zp_dtype": "torch.int8"},
            ignore=[],
            **_NO_TRANSFORMS,
        ),
        ("w4a16-asym", {"group": 32}),
    ),
    "a W8A8 Qwen3-32B": (
        _compressed_tensors(
            "int-quantized",
            {"num_bits": 8, "strategy": "channel", "group_size": None, "symmetric": True, "observer": "mse"},
            {"num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True, "type": "int"},
            ignore=["lm_head"],
        ),
        ("w8a8", {}),
    ),
    "Qwen/Qwen3.5-35B-A3B-GPTQ-Int4": (
        _GPTQ
        | {"desc_act": False, "static_groups": False, "modules_to_not_convert": []}
        | {
            "dynamic": {"lm_head": {}, "model.language_model.embed_tokens": {}}
            | {f"-:.*{name}.*": {} for name in ("attn", "shared_expert", "mtp", "visual")}
        },
        ("gptq", {"group": 128}),
    ),
    "TheBloke's Llama 2 GPTQ": (
        _GPTQ | {"desc_act": True, "model_name_or_path": None, "model_file_base_name": "model"},
        ("gptq", {"group": 128, "desc_act": True}),
    ),
}
