"""Qwen3.5: gated delta nets with gated attention in every fourth layer, and Qwen3-VL's tower."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.families.qwen3_vl.vision import vision_modalities
from triptych.models.families.qwen_vl import TASK_TOKENS, TENSOR_RENAMES, has_tied_embeddings
from triptych.models.family import Family, TokenizerOverrides
from triptych.models.llama import (
    LLAMA_DEFAULTS,
    attention_bias_pattern,
    llama_layer,
    llama_model,
    rope_parameters,
)
from triptych.models.specs import (
    AttentionSpec,
    GatedDeltaNetSpec,
    LayerSpec,
    MLPSpec,
    MoESpec,
    NormSpec,
    RopeSpec,
    RouterSpec,
)

_DENSE_DEFAULTS = LLAMA_DEFAULTS | {
    "full_attention_interval": 4,
    "head_dim": 256,
    "intermediate_size": 12288,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "vocab_size": 248_320,
}
_MOE_DEFAULTS = _DENSE_DEFAULTS | {
    "hidden_size": 2048,
    "moe_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 512,
}
_DEFAULT_MROPE_SECTION = (11, 11, 10)
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "mlp_only_layers": ([],),
    "norm_topk_prob": (True,),
    "output_gate_type": ("swish", "silu"),
}
"""Fields of published configs that transformers does not read, with the values that mean what it computes."""


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Qwen3.5 checkpoint, dense or with experts, with its tower or as a text model."""
    checkpoint.set_tensor_renames(TENSOR_RENAMES)
    model_type = checkpoint.config["model_type"]
    has_tower = not model_type.endswith("_text")
    has_experts = model_type.startswith("qwen3_5_moe")
    defaults = _MOE_DEFAULTS if has_experts else _DENSE_DEFAULTS
    config = checkpoint.config_section("text_config" if has_tower else "", defaults)
    for name, supported in _SUPPORTED_VALUES.items():
        if config.get(name) not in (None, *supported):
            raise StartupError(f"config.json has {name} = {config[name]!r}; supported: {supported[0]!r}")

    full_attention = _full_attention_layer(config, _experts(config) if has_experts else None, has_tower)
    layers_by_type = {
        "full_attention": full_attention,
        "linear_attention": replace(full_attention, mixer=_delta_net(config), rope=None),
    }
    language_model = llama_model(
        config,
        [layers_by_type[layer_type] for layer_type in _layer_types(config)],
        final_norm=_norm("norm", config),
        tie_word_embeddings=has_tied_embeddings(checkpoint),
        required_biases=attention_bias_pattern(config),
    )
    return Family(
        checkpoint,
        language_model,
        vision_modalities(checkpoint) if has_tower else {},
        # The smaller sizes have no generation config, and their config.json names only <|endoftext|>.
        TokenizerOverrides(task_tokens=TASK_TOKENS, eos_tokens=("<|im_end|>",)),
        # The layer that predicts further tokens, and a tower that a text model was saved with.
        ignored_weights=r"^(model\.)?mtp\." if has_tower else r"^(model\.)?mtp\.|^visual\.",
    )


def _layer_types(config: Mapping[str, Any]) -> list[str]:
    """Returns "linear_attention" or "full_attention" for each layer."""
    num_layers = config["num_hidden_layers"]
    types: list[str] = config.get("layer_types") or [
        "linear_attention" if (index + 1) % config["full_attention_interval"] else "full_attention"
        for index in range(num_layers)
    ]
    if len(types) != num_layers or set(types) - {"linear_attention"} != {"full_attention"}:
        raise ValueError(
            f"layer_types must be linear_attention or full_attention for {num_layers} layers, "
            "and full_attention for at least one"
        )
    return types


def _norm(name: str, config: Mapping[str, Any]) -> NormSpec:
    return NormSpec(name, config["rms_norm_eps"], weight_offset=1.0)


def _delta_net(config: Mapping[str, Any]) -> GatedDeltaNetSpec:
    return GatedDeltaNetSpec(
        num_key_heads=config["linear_num_key_heads"],
        num_value_heads=config["linear_num_value_heads"],
        key_head_dim=config["linear_key_head_dim"],
        value_head_dim=config["linear_value_head_dim"],
        conv_kernel_size=config["linear_conv_kernel_dim"],
        norm_eps=config["rms_norm_eps"],
    )


def _experts(config: Mapping[str, Any]) -> MoESpec:
    return MoESpec(
        num_experts=config["num_experts"],
        top_k=config["num_experts_per_tok"],
        intermediate_size=config["moe_intermediate_size"],
        shared_experts=MLPSpec.gated("mlp.shared_expert", config["shared_expert_intermediate_size"]),
        shared_gate_name="mlp.shared_expert_gate",
        router=RouterSpec("mlp.gate", renormalize=True),
    )


def _full_attention_layer(config: Mapping[str, Any], experts: MoESpec | None, has_tower: bool) -> LayerSpec:
    layer = llama_layer(config, experts=experts)
    assert isinstance(layer.mixer, AttentionSpec)
    qk_norms = (_norm("q_norm", config), _norm("k_norm", config))
    return replace(
        layer,
        mixer_norm=_norm("input_layernorm", config),
        mixer=replace(layer.mixer, qk_norms=qk_norms, has_output_gate=True),
        mlp_norm=_norm("post_attention_layernorm", config),
        rope=_rope(config, layer.mixer.head_dim, has_tower),
    )


def _rope(config: Mapping[str, Any], head_dim: int, has_tower: bool) -> RopeSpec:
    """Describes interleaved M-RoPE on the first part of each head."""
    parameters = rope_parameters(config)
    factor = parameters.get("partial_rotary_factor", config["partial_rotary_factor"])
    rotary_dim = int(head_dim * factor)
    if not 0 < rotary_dim <= head_dim or rotary_dim % 2:
        raise ValueError(f"partial_rotary_factor {factor} must pick an even part of a head of {head_dim}")
    # transformers interleaves whatever the config says, and vLLM does not.
    if has_tower and not parameters.get("mrope_interleaved", True):
        raise ValueError("mrope_interleaved must be true for Qwen3.5")
    # In text, all three positions are equal. M-RoPE still spares a table of all 262,144 positions.
    text_section = (rotary_dim // 2, 0, 0)
    section = parameters.get("mrope_section", _DEFAULT_MROPE_SECTION) if has_tower else text_section
    return RopeSpec(rotary_dim, parameters, tuple(section), mrope_interleaved=True)
