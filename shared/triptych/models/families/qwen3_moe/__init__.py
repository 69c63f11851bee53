"""Qwen3-MoE: Qwen3's attention, with experts in place of most or all of its MLPs."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family
from triptych.models.llama import (
    LLAMA_DEFAULTS,
    attention_bias_pattern,
    llama_layer,
    llama_model,
    qwen_experts,
)

_DEFAULTS = LLAMA_DEFAULTS | {
    "decoder_sparse_step": 1,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "max_position_embeddings": 32768,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "vocab_size": 151_936,
}


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Qwen3-MoE checkpoint."""
    config = checkpoint.config_section("", _DEFAULTS)
    # Unlike dense Qwen3, it has a window in every layer or in none, whatever `max_window_layers` says.
    window = (config["sliding_window"] or 0) if config.get("use_sliding_window") else 0
    renormalize = bool(config.get("norm_topk_prob"))
    layers = []
    for index in range(config["num_hidden_layers"]):
        experts = qwen_experts(config, index, renormalize=renormalize)
        layers.append(llama_layer(config, sliding_window=window, has_qk_norms=True, experts=experts))
    required_biases = attention_bias_pattern(config)
    return Family(checkpoint, llama_model(config, layers, required_biases=required_biases))
