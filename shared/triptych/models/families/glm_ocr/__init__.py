"""GLM-OCR: a tower like Qwen2-VL's, and a language model that norms each sublayer's input and output."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen_vl import TENSOR_RENAMES, has_tied_embeddings
from triptych.models.families.qwen_vl.cost import costs_by_max_pixels, full_attention_flops
from triptych.models.families.qwen_vl.sizing import ImageSizing
from triptych.models.family import Family, ResizableImageSpec, TokenizerOverrides
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model, rope_parameters
from triptych.models.photo_cost import PhotoCost
from triptych.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec, RopeSpec

IMAGE_TOKEN = "<|image|>"
_TEXT_DEFAULTS = LLAMA_DEFAULTS | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 16,
    "num_hidden_layers": 16,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "vocab_size": 59_392,
}
_VISION_DEFAULTS = {
    "attention_bias": True,
    "depth": 24,
    "hidden_act": "silu",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "patch_size": 14,
    "rms_norm_eps": 1e-5,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_DEFAULT_MROPE_SECTION = (8, 12, 12)


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the tower's config with defaults."""
    return checkpoint.config_section("vision_config", _VISION_DEFAULTS)


def image_sizing(checkpoint: Checkpoint) -> ImageSizing:
    """Returns how images are sized. The limits on their pixels count each frame of a temporal patch."""
    config = vision_config(checkpoint)
    num_frames = int(config["temporal_patch_size"])
    return ImageSizing.from_config(
        config, num_frames=num_frames, default_min_tokens=8, default_max_tokens=7500
    )


def photo_costs(checkpoint: Checkpoint) -> list[PhotoCost]:
    """Returns a phone photo's cost under the server's settings, then under several values of `max_pixels`."""
    flops = functools.partial(full_attention_flops, vision_config(checkpoint))
    return costs_by_max_pixels(checkpoint, image_sizing(checkpoint), flops)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a GLM-OCR checkpoint."""
    checkpoint.set_tensor_renames(TENSOR_RENAMES)
    config = checkpoint.config_section("text_config", _TEXT_DEFAULTS)
    vision = vision_config(checkpoint)
    tower = image_sizing(checkpoint).tower_spec(
        checkpoint,
        implementation=f"{__name__}.tower:GlmOcrTower",
        hidden_size=vision["hidden_size"],
        required_biases=r"^visual\.blocks\." if vision["attention_bias"] else "",
    )
    images = ResizableImageSpec(f"{__name__}.processor:GlmOcrProcessor", tower, f"{__name__}:photo_costs")
    return Family(
        checkpoint,
        llama_model(config, _layer(config), tie_word_embeddings=has_tied_embeddings(checkpoint)),
        {"image": images},
        # The published tokenizer has the placeholder as an ordinary token, which users could type.
        TokenizerOverrides(special_tokens=(IMAGE_TOKEN,)),
        # The layer for multi-token prediction is stored as one more after the last.
        ignored_weights=rf"^model\.layers\.{config['num_hidden_layers']}\.",
    )


def _layer(config: Mapping[str, Any]) -> LayerSpec:
    """Describes a layer with four norms, M-RoPE on adjacent pairs, and one tensor for gate and up."""
    layer = llama_layer(config)
    assert isinstance(layer.mixer, AttentionSpec)
    rope = rope_parameters(config)
    rotary_fraction = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    if not 0 < rotary_fraction <= 1:
        raise ValueError(f"partial_rotary_factor must be above 0 and at most 1, not {rotary_fraction}")
    mrope_section = tuple(rope.get("mrope_section", _DEFAULT_MROPE_SECTION))
    return replace(
        layer,
        mixer=replace(layer.mixer, is_neox_style=False),
        rope=RopeSpec(int(layer.mixer.head_dim * rotary_fraction), rope, mrope_section),
        post_mixer_norm=NormSpec("post_self_attn_layernorm", config["rms_norm_eps"]),
        mlp=MLPSpec(config["intermediate_size"], gate_name="mlp.gate_up_proj", up_name="mlp.gate_up_proj"),
        post_mlp_norm=NormSpec("post_mlp_layernorm", config["rms_norm_eps"]),
    )
