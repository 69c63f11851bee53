"""Gemma 3: sliding-window and full attention layers, and images whose tokens attend in both directions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import Family, ResizableImageSpec, TokenizerOverrides, TowerSpec
from triptych.models.llama import attention_bias_pattern, layer_types, llama_model
from triptych.models.specs import AttentionSpec, LanguageModelSpec, LayerSpec, MLPSpec, NormSpec, RopeSpec

START_OF_IMAGE = "<start_of_image>"
IMAGE_SOFT_TOKEN = "<image_soft_token>"
END_OF_IMAGE = "<end_of_image>"
_MAX_CROPS = 4
"""The most crops that pan and scan adds to an image, by transformers' default."""

# transformers' defaults. The published configs leave out most fields that equal them.
_TEXT_DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "rope_local_base_freq": 10_000.0,
    "rope_theta": 1_000_000.0,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
    "vocab_size": 262_208,
}
_VISION_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 768,
    "image_size": 224,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "patch_size": 16,
}
_UNSUPPORTED_FIELDS = ("attn_logit_softcapping", "use_bidirectional_attention")
# Maps the tensor names that versions of transformers have saved to one spelling.
_RENAMES = (
    (r"^model\.", ""),
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.(model\.)*", "language_model.model."),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
)


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the SigLIP config, with defaults filled in."""
    return checkpoint.config_section("vision_config", _VISION_DEFAULTS)


def tokens_per_image(checkpoint: Checkpoint) -> int:
    """The number of embeddings to which the projector pools an image."""
    return int(checkpoint.config_section("", {"mm_tokens_per_image": 256})["mm_tokens_per_image"])


def gemma_norm(name: str, eps: float) -> NormSpec:
    """Describes one of Gemma's RMSNorms, which scale by 1 + weight."""
    return NormSpec(name, eps, weight_offset=1.0)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Gemma 3 checkpoint with a vision tower (`gemma3`) or without one (`gemma3_text`)."""
    if checkpoint.config["model_type"] == "gemma3_text":
        return Family(checkpoint, _language_model(checkpoint.config_section("", _TEXT_DEFAULTS)))

    checkpoint.set_tensor_renames(_RENAMES)
    language_model = replace(
        _language_model(checkpoint.config_section("text_config", _TEXT_DEFAULTS)),
        prefix="language_model.model",
        max_bidirectional_tokens=tokens_per_image(checkpoint),
    )
    if language_model.logit_soft_cap:
        # transformers caps only a text-only model's logits, so the config's intent is unknown.
        raise StartupError("config.json sets final_logit_softcapping, which only gemma3_text supports")
    vision = vision_config(checkpoint)
    tower = TowerSpec(
        implementation=f"{__name__}.tower:Gemma3Tower",
        weight_prefixes=("vision_tower.", "multi_modal_projector."),
        hidden_size=vision["hidden_size"],
        required_biases=r"^vision_tower\.",
        max_sequence_length=(vision["image_size"] // vision["patch_size"]) ** 2,
        max_output_tokens=(1 + _MAX_CROPS) * tokens_per_image(checkpoint),
    )
    return Family(
        checkpoint,
        language_model,
        {
            "image": ResizableImageSpec(
                f"{__name__}.processor:Gemma3Processor", tower, f"{__name__}.cost:photo_costs"
            )
        },
        TokenizerOverrides(special_tokens=(START_OF_IMAGE, IMAGE_SOFT_TOKEN, END_OF_IMAGE)),
        ignored_weights=r"^vision_tower\.head\.",
    )


def _language_model(config: Mapping[str, Any]) -> LanguageModelSpec:
    for name in _UNSUPPORTED_FIELDS:
        if config.get(name):
            raise StartupError(f"config.json sets {name}, which is not supported")
    types = layer_types(config, lambda index: (index + 1) % config["sliding_window_pattern"] != 0)
    return llama_model(
        config,
        [_layer(config, layer_type) for layer_type in types],
        final_norm=gemma_norm("norm", config["rms_norm_eps"]),
        logit_soft_cap=config.get("final_logit_softcapping"),
        embedding_scale=config["hidden_size"] ** 0.5,
        required_biases=attention_bias_pattern(config),
    )


def _layer(config: Mapping[str, Any], layer_type: str) -> LayerSpec:
    eps = config["rms_norm_eps"]
    sliding_window = config["sliding_window"] if layer_type == "sliding_attention" else None
    attention = AttentionSpec(
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        sliding_window=sliding_window or 0,
        scale=config["query_pre_attn_scalar"] ** -0.5,
        qk_norms=(gemma_norm("q_norm", eps), gemma_norm("k_norm", eps)),
    )
    return LayerSpec(
        mixer_norm=gemma_norm("input_layernorm", eps),
        mixer=attention,
        post_mixer_norm=gemma_norm("post_attention_layernorm", eps),
        mlp_norm=gemma_norm("pre_feedforward_layernorm", eps),
        mlp=MLPSpec(config["intermediate_size"], config["hidden_activation"]),
        post_mlp_norm=gemma_norm("post_feedforward_layernorm", eps),
        rope=RopeSpec(config["head_dim"], _rope_parameters(config, layer_type)),
    )


def _rope_parameters(config: Mapping[str, Any], layer_type: str) -> dict[str, Any]:
    """Returns one layer type's rotary settings, from `rope_parameters` or from the older flat fields."""
    given = (config.get("rope_parameters") or {}).get(layer_type) or {}
    if layer_type == "sliding_attention":
        return {"rope_theta": config["rope_local_base_freq"], **given}
    return {"rope_theta": config["rope_theta"], **given, **(config.get("rope_scaling") or {})}
