"""Turns a Llama-style config into layer specs. Most families start from these and replace a part."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triptych.checkpoints.rope_overrides import merge_rope
from triptych.core.errors import StartupError
from triptych.models.specs import (
    AttentionSpec,
    LanguageModelSpec,
    LayerSpec,
    MLPSpec,
    MoESpec,
    NormSpec,
    RopeSpec,
    RouterSpec,
)

LLAMA_DEFAULTS = {
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "rms_norm_eps": 1e-6,
    "vocab_size": 32000,
}
"""transformers' defaults. It saves nested configs without the fields that equal them."""


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers a config's rotary settings, which older configs keep in `rope_scaling` and `rope_theta`."""
    parameters = merge_rope(config.get("rope_parameters") or {}, config.get("rope_scaling") or {})
    theta = parameters.get("rope_theta") or config.get("rope_theta") or 10_000
    return parameters | {"rope_theta": float(theta)}


def layer_types(config: Mapping[str, Any], is_sliding: Callable[[int], bool]) -> list[str]:
    """Returns "sliding_attention" or "full_attention" for each layer.

    `is_sliding` takes a layer's index, and decides for the older configs that have no `layer_types`.
    """
    num_layers = config["num_hidden_layers"]
    types: list[str] = config.get("layer_types") or [
        "sliding_attention" if is_sliding(index) else "full_attention" for index in range(num_layers)
    ]
    if len(types) != num_layers or not set(types) <= {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer_types must be sliding_attention or full_attention for {num_layers} layers")
    return types


def sliding_windows(config: Mapping[str, Any], is_sliding: Callable[[int], bool]) -> list[int]:
    """Returns each layer's sliding window, or 0 for full attention. `is_sliding` is as in `layer_types`."""
    types = layer_types(config, is_sliding)
    return [(config["sliding_window"] or 0) if each == "sliding_attention" else 0 for each in types]


def qwen_windows(config: Mapping[str, Any]) -> list[int]:
    """Returns the sliding windows of Qwen's layers, of which the first `max_window_layers` have none."""
    if not config.get("use_sliding_window") or not config.get("sliding_window"):
        return [0] * int(config["num_hidden_layers"])
    return sliding_windows(config, lambda index: index >= config["max_window_layers"])


def qwen_experts(config: Mapping[str, Any], layer_index: int, *, renormalize: bool) -> MoESpec | None:
    """Describes the experts of one of Qwen's layers, or returns None for a layer with a dense MLP."""
    is_sparse_step = (layer_index + 1) % config["decoder_sparse_step"] == 0
    if not is_sparse_step or layer_index in (config.get("mlp_only_layers") or ()):
        return None
    # The published configs say `num_experts`, and transformers saves that under another name.
    num_experts = config["num_local_experts" if "num_local_experts" in config else "num_experts"]
    router = RouterSpec("mlp.gate", renormalize=renormalize)
    return MoESpec(num_experts, config["num_experts_per_tok"], config["moe_intermediate_size"], router)


def attention_bias_pattern(config: Mapping[str, Any]) -> str:
    """Returns the `required_biases` pattern that a config's `attention_bias` stands for."""
    return r"\.self_attn\." if config.get("attention_bias") else ""


def llama_layer(
    config: Mapping[str, Any],
    *,
    sliding_window: int = 0,
    has_qk_norms: bool = False,
    mrope_section: tuple[int, ...] = (),
    experts: MoESpec | None = None,
) -> LayerSpec:
    """Describes a layer with RMSNorms, grouped-query attention, RoPE, and a SwiGLU MLP or else `experts`."""
    if config["hidden_act"] != "silu":
        raise StartupError(f"config.json names the activation {config['hidden_act']!r}; supported: silu")
    eps = config["rms_norm_eps"]
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    attention = AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=config.get("num_key_value_heads") or num_heads,
        head_dim=head_dim,
        sliding_window=sliding_window,
        qk_norms=(NormSpec("q_norm", eps), NormSpec("k_norm", eps)) if has_qk_norms else None,
    )
    return LayerSpec(
        mixer_norm=NormSpec("input_layernorm", eps),
        mixer=attention,
        mlp_norm=NormSpec("post_attention_layernorm", eps),
        mlp=experts or MLPSpec(config["intermediate_size"]),
        rope=RopeSpec(head_dim, rope_parameters(config), mrope_section),
    )


def llama_model(
    config: Mapping[str, Any], layers: LayerSpec | Sequence[LayerSpec], **overrides: Any
) -> LanguageModelSpec:
    """Describes a model with Llama's embeddings, final norm and head.

    A single `LayerSpec` is repeated `num_hidden_layers` times. `overrides` are fields of the result.
    """
    if isinstance(layers, LayerSpec):
        layers = [layers] * config["num_hidden_layers"]
    fields = {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "max_position_embeddings": config["max_position_embeddings"],
        "layers": tuple(layers),
        "final_norm": NormSpec("norm", config["rms_norm_eps"]),
        "tie_word_embeddings": bool(config.get("tie_word_embeddings")),
    }
    return LanguageModelSpec(**fields | overrides)
