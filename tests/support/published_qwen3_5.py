"""Qwen3.5's published sizes, in the form of their config.json, and their exact numbers of parameters.

Copies of the configs of 0.8B and 35B-A3B were found. For the other rows no whole config was, and the count
confirms the sizes. A count is the hub's: it has a tied head once, and the `mtp` layer.
"""

_TEXT = {
    "attention_bias": False,
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "eos_token_id": 248044,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
    "vocab_size": 248320,
}
_VISION = {
    "deepstack_visual_indexes": [],
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_SMALL_TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_MEDIUM_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
_LARGE_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}


def _config(layers, width, heads, kv_heads, value_heads, feed_forward, tower=_LARGE_TOWER, tied=False):
    model_type = "qwen3_5_moe" if "num_experts" in feed_forward else "qwen3_5"
    text = {
        "hidden_size": width,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "linear_num_value_heads": value_heads,
        "model_type": f"{model_type}_text",
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }
    return {
        "model_type": model_type,
        "text_config": _TEXT | text | feed_forward,
        "vision_config": _VISION | tower | {"model_type": model_type, "out_hidden_size": width},
        "tie_word_embeddings": tied,
    }


def _dense(width):
    return {"intermediate_size": width}


def _experts(count, top_k, width):
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": count, "num_experts_per_tok": top_k} | widths


PUBLISHED_QWEN3_5 = {
    "Qwen3.5-0.8B": (_config(24, 1024, 8, 2, 16, _dense(3584), _SMALL_TOWER, tied=True), 873_438_784),
    "Qwen3.5-2B": (_config(24, 2048, 8, 2, 16, _dense(6144), _MEDIUM_TOWER, tied=True), 2_274_069_824),
    "Qwen3.5-4B": (_config(32, 2560, 16, 4, 32, _dense(9216), _MEDIUM_TOWER, tied=True), 4_659_865_088),
    "Qwen3.5-9B": (_config(32, 4096, 16, 4, 32, _dense(12288)), 9_653_104_368),
    "Qwen3.5-27B": (_config(64, 5120, 24, 4, 48, _dense(17408)), 27_781_427_952),
    "Qwen3.5-35B-A3B": (_config(40, 2048, 16, 2, 32, _experts(256, 8, 512)), 35_951_822_704),
    "Qwen3.5-122B-A10B": (_config(48, 3072, 32, 2, 64, _experts(256, 8, 1024)), 125_086_497_008),
    "Qwen3.5-397B-A17B": (_config(60, 4096, 32, 2, 64, _experts(512, 10, 1024)), 403_397_928_944),
}
