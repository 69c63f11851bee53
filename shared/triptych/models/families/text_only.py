"""Llama, Mistral, Qwen2 and Qwen3."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family
from triptych.models.text_config import LLAMA_DEFAULTS, TextConfig

_DEFAULTS = {"mistral": {"sliding_window": 4096, "num_key_value_heads": 8}, "qwen3": {"head_dim": 128}}


def describe(checkpoint: Checkpoint) -> Family:
    kind = checkpoint.config["model_type"]
    config = checkpoint.config_section("", LLAMA_DEFAULTS | _DEFAULTS.get(kind, {}))
    window = config["sliding_window"] if kind == "mistral" else 0
    biased = {
        r"[qkv]_proj$": kind == "qwen2",
        r"\.self_attn\.": config.get("attention_bias"),
        r"\.mlp\.": config.get("mlp_bias"),
    }
    text = TextConfig.like_llama(config, window=window or 0, norms_heads=kind == "qwen3")
    return Family(checkpoint, text, biased="|".join(pattern for pattern, holds in biased.items() if holds))
