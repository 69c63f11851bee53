"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and image features that are added at several depths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen3_vl.vision import deepstack_layers, vision_modalities
from triptych.models.families.qwen_vl import TASK_TOKENS, TENSOR_RENAMES
from triptych.models.family import Family, TokenizerOverrides
from triptych.models.llama import (
    LLAMA_DEFAULTS,
    attention_bias_pattern,
    llama_layer,
    llama_model,
    qwen_experts,
    rope_parameters,
)
from triptych.models.specs import LayerSpec, MoESpec

_DEFAULTS = LLAMA_DEFAULTS | {"max_position_embeddings": 128_000, "rope_theta": 5e5, "vocab_size": 151_936}
_DENSE_DEFAULTS = _DEFAULTS | {"head_dim": 128, "intermediate_size": 22016, "num_key_value_heads": 32}
_MOE_DEFAULTS = _DEFAULTS | {
    "decoder_sparse_step": 1,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "num_attention_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_key_value_heads": 16,
}
_DEFAULT_MROPE_SECTION = (24, 20, 20)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Qwen3-VL checkpoint, dense or with experts."""
    checkpoint.set_tensor_renames(TENSOR_RENAMES)
    has_experts = checkpoint.config["model_type"] == "qwen3_vl_moe"
    config = checkpoint.config_section("text_config", _MOE_DEFAULTS if has_experts else _DENSE_DEFAULTS)
    # transformers renormalizes whatever the config says, and vLLM does not.
    if has_experts and not config.get("norm_topk_prob", True):
        raise ValueError("norm_topk_prob must be true for Qwen3-VL")
    layers = [
        _layer(config, qwen_experts(config, index, renormalize=True) if has_experts else None)
        for index in range(config["num_hidden_layers"])
    ]
    num_deepstack_sets = len(deepstack_layers(checkpoint))
    if num_deepstack_sets > len(layers):
        raise ValueError(f"{len(layers)} layers cannot take {num_deepstack_sets} deepstack_visual_indexes")
    # The top of the config decides, since transformers saves a tie that it ignores in an MoE's `text_config`.
    is_tied = checkpoint.config.get("tie_word_embeddings", config.get("tie_word_embeddings"))
    language_model = llama_model(
        config,
        layers,
        tie_word_embeddings=bool(is_tied),
        num_media_feature_sets=1 + num_deepstack_sets,
        required_biases=attention_bias_pattern(config),
    )
    overrides = TokenizerOverrides(task_tokens=TASK_TOKENS)
    family = Family(checkpoint, language_model, vision_modalities(checkpoint), overrides)
    if not num_deepstack_sets:
        return family
    return replace(family, language_model_class=f"{__name__}.language_model:DeepstackLanguageModel")


def _layer(config: Mapping[str, Any], experts: MoESpec | None) -> LayerSpec:
    """Describes a layer of Qwen3 with interleaved M-RoPE."""
    rope = rope_parameters(config)
    # transformers interleaves whatever the config says, and vLLM does not.
    if not rope.get("mrope_interleaved", True):
        raise ValueError("mrope_interleaved must be true for Qwen3-VL")
    mrope_section = tuple(rope.get("mrope_section", _DEFAULT_MROPE_SECTION))
    layer = llama_layer(config, has_qk_norms=True, mrope_section=mrope_section, experts=experts)
    assert layer.rope
    return replace(layer, rope=replace(layer.rope, mrope_interleaved=True))
