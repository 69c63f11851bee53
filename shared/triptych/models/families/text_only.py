"""Llama, Mistral, Qwen2 and Qwen3."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model

_DEFAULTS_BY_MODEL_TYPE = {
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen3": {"head_dim": 128},
}


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a text-only model with Llama's layers."""
    model_type = checkpoint.config["model_type"]
    config = checkpoint.config_section("", LLAMA_DEFAULTS | _DEFAULTS_BY_MODEL_TYPE.get(model_type, {}))
    sliding_window = config["sliding_window"] if model_type == "mistral" else None
    layer = llama_layer(config, sliding_window=sliding_window or 0, has_qk_norms=model_type == "qwen3")

    required_biases = []
    if model_type == "qwen2":
        required_biases.append(r"[qkv]_proj$")
    if config.get("attention_bias"):
        required_biases.append(r"\.self_attn\.")
    if config.get("mlp_bias"):
        required_biases.append(r"\.mlp\.")
    return Family(checkpoint, llama_model(config, layer, required_biases="|".join(required_biases)))
