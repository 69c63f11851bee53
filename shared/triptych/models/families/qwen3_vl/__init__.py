"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and image features that are added at several depths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen3_vl.vision import deepstack_layers, image_modality
from triptych.models.families.qwen_vl import TASK_TOKENS, TENSOR_RENAMES, has_tied_embeddings
from triptych.models.family import Family, TokenizerOverrides
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model, rope_parameters
from triptych.models.specs import LayerSpec, MoESpec

_DENSE_DEFAULTS = LLAMA_DEFAULTS | {
    "head_dim": 128,
    "intermediate_size": 22016,
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 32,
    "rope_theta": 5e5,
    "vocab_size": 151_936,
}
_DEFAULT_MROPE_SECTION = (24, 20, 20)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Qwen3-VL checkpoint, dense or with experts."""
    checkpoint.set_tensor_renames(TENSOR_RENAMES)
    config = checkpoint.config_section("text_config", _DENSE_DEFAULTS)
    layers = [_layer(config, None)] * config["num_hidden_layers"]
    num_deepstack_sets = len(deepstack_layers(checkpoint))
    if num_deepstack_sets > len(layers):
        raise ValueError(f"{len(layers)} layers cannot take {num_deepstack_sets} deepstack_visual_indexes")
    language_model = llama_model(
        config,
        layers,
        tie_word_embeddings=has_tied_embeddings(checkpoint),
        num_media_feature_sets=1 + num_deepstack_sets,
        required_biases=r"\.self_attn\." if config.get("attention_bias") else "",
    )
    overrides = TokenizerOverrides(task_tokens=TASK_TOKENS)
    family = Family(checkpoint, language_model, {"image": image_modality(checkpoint)}, overrides)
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
