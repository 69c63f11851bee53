"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family
from triptych.models.llama import (
    LLAMA_DEFAULTS,
    attention_bias_pattern,
    llama_layer,
    llama_model,
    qwen_windows,
    sliding_windows,
)

_DEFAULTS_BY_MODEL_TYPE = {
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"max_window_layers": 28},
    "qwen3": {"head_dim": 128, "max_window_layers": 28},
}


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a text-only model with Llama's layers."""
    model_type = checkpoint.config["model_type"]
    config = checkpoint.config_section("", LLAMA_DEFAULTS | _DEFAULTS_BY_MODEL_TYPE.get(model_type, {}))
    layers = [
        llama_layer(config, sliding_window=window, has_qk_norms=model_type == "qwen3")
        for window in _windows(config)
    ]

    required_biases = []
    if model_type == "qwen2":
        required_biases.append(r"[qkv]_proj$")
    if pattern := attention_bias_pattern(config):
        required_biases.append(pattern)
    if config.get("mlp_bias"):
        required_biases.append(r"\.mlp\.")
    return Family(checkpoint, llama_model(config, layers, required_biases="|".join(required_biases)))


def _windows(config: Mapping[str, Any]) -> list[int]:
    """Returns each layer's sliding window, or 0 for full attention."""
    match config["model_type"]:
        case "mistral":
            return sliding_windows(config, lambda _: True)
        case "qwen2" | "qwen3":
            return qwen_windows(config)
        case _:
            return [0] * int(config["num_hidden_layers"])
