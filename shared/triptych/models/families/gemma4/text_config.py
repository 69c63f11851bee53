"""Turns the config of Gemma 4's language model into layer specs."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.families.gemma4.vision_config import TOKEN_BUDGETS, is_unified
from triptych.models.llama import attention_bias_pattern, layer_types, llama_model
from triptych.models.specs import (
    AttentionSpec,
    LanguageModelSpec,
    LayerSpec,
    MLPSpec,
    MoESpec,
    NormSpec,
    ParallelMoESpec,
    RopeSpec,
    RouterSpec,
)

_FULL_ATTENTION = "full_attention"
_FULL_ATTENTION_PERIOD = 6
_PER_LAYER_FIELDS = {"head_dim", "num_key_value_heads"}
_DEFAULT_PER_LAYER_INPUT_SIZE = 256
# transformers' defaults.
_ROPE_DEFAULTS = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
    _FULL_ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_DEFAULTS = {
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_hidden_layers": 30,
    "num_key_value_heads": 4,
    "num_kv_shared_layers": 0,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "vocab_size": 262_144,
    "vocab_size_per_layer_input": 262_144,
}
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}


def text_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the language model's config, with defaults filled in."""
    section = "" if checkpoint.config["model_type"].endswith("_text") else "text_config"
    return checkpoint.config_section(section, _UNIFIED_DEFAULTS if is_unified(checkpoint) else _DEFAULTS)


def describe_language_model(checkpoint: Checkpoint) -> LanguageModelSpec:
    """Describes the language model, under the prefix "model"."""
    config = text_config(checkpoint)
    bidirectional = config.get("use_bidirectional_attention")
    if bidirectional not in (None, "vision"):
        raise StartupError(
            f"config.json sets use_bidirectional_attention to {bidirectional!r}; "
            "only a model with 'vision' or null can generate text"
        )
    if config.get("rope_scaling"):
        raise StartupError("config.json sets rope_scaling; Gemma 4 takes rope_parameters for each layer type")
    types = layer_types(config, lambda index: (index + 1) % _FULL_ATTENTION_PERIOD != 0)
    # transformers makes the last layer a full one, whatever the config says.
    types = [*types[:-1], _FULL_ATTENTION]
    return llama_model(
        config,
        [_layer(config, types, index) for index in range(len(types))],
        tie_word_embeddings=bool(checkpoint.config.get("tie_word_embeddings", True)),
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_soft_cap=config.get("final_logit_softcapping"),
        per_layer_input_size=_per_layer_input_size(config),
        max_bidirectional_tokens=max(TOKEN_BUDGETS) if bidirectional else 0,
        required_biases=attention_bias_pattern(config),
    )


def kv_shared_layers(spec: LanguageModelSpec) -> list[int]:
    """The indices of the layers that read an earlier layer's cache. They are the model's last."""
    return [
        index
        for index, layer in enumerate(spec.layers)
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_source_layer is not None
    ]


def unused_kv_weights(spec: LanguageModelSpec) -> str:
    """A regex for the key and value tensors that checkpoints have for layers that read another's cache."""
    indices = "|".join(map(str, kv_shared_layers(spec)))
    return rf"^model\.layers\.({indices})\.self_attn\.[kv]_(proj|norm)\." if indices else ""


def _per_layer_input_size(config: Mapping[str, Any]) -> int:
    size: int = config.get("hidden_size_per_layer_input", _DEFAULT_PER_LAYER_INPUT_SIZE) or 0
    if not isinstance(size, int) or size < 0:
        raise TypeError(f"hidden_size_per_layer_input must be a whole number from 0 up, not {size!r}")
    if size and not config["pad_token_id"] < config["vocab_size"] <= config["vocab_size_per_layer_input"]:
        raise ValueError("vocab_size must be above pad_token_id, and at most vocab_size_per_layer_input")
    return size


def _layer(config: Mapping[str, Any], types: list[str], index: int) -> LayerSpec:
    eps = config["rms_norm_eps"]
    is_full = types[index] == _FULL_ATTENTION
    kv_source_layer = _kv_source_layer(config, types, index)
    head_dim, num_kv_heads = _kv_shape(config, index, is_full)
    if kv_source_layer is not None and _kv_shape(config, kv_source_layer, is_full) != (
        head_dim,
        num_kv_heads,
    ):
        raise ValueError(f"layer {index} reads the cache of layer {kv_source_layer}, whose heads differ")
    attention = AttentionSpec(
        num_heads=config["num_attention_heads"],
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        sliding_window=0 if is_full else config["sliding_window"] or 0,
        scale=1.0,
        qk_norms=(NormSpec("q_norm", eps), NormSpec("k_norm", eps)),
        v_norm=NormSpec("v_norm", eps, has_weight=False),
        has_keys_as_values=is_full and bool(config.get("attention_k_eq_v")),
        kv_source_layer=kv_source_layer,
    )
    intermediate_size = config["intermediate_size"]
    if kv_source_layer is not None and config.get("use_double_wide_mlp"):
        intermediate_size *= 2
    mlp = MLPSpec(intermediate_size, config["hidden_activation"])
    rope_parameters = (config.get("rope_parameters") or _ROPE_DEFAULTS)[types[index]]
    return LayerSpec(
        mixer_norm=NormSpec("input_layernorm", eps),
        mixer=attention,
        post_mixer_norm=NormSpec("post_attention_layernorm", eps),
        mlp_norm=NormSpec("pre_feedforward_layernorm", eps),
        mlp=_with_experts(config, mlp) if config.get("enable_moe_block") else mlp,
        post_mlp_norm=NormSpec("post_feedforward_layernorm", eps),
        rope=RopeSpec(head_dim, rope_parameters),
    )


def _with_experts(config: Mapping[str, Any], mlp: MLPSpec) -> ParallelMoESpec:
    eps = config["rms_norm_eps"]
    # The first published configs have the second spelling.
    expert_size: Any = config.get("moe_intermediate_size") or config.get("expert_intermediate_size")
    sizes = (config.get("num_experts"), config.get("top_k_experts"), expert_size)
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
    router = RouterSpec("router.proj", renormalize=True, expert_scale_name="router.per_expert_scale")
    return ParallelMoESpec(
        mlp=mlp,
        mlp_output_norm=NormSpec("post_feedforward_layernorm_1", eps),
        moe=MoESpec(
            config["num_experts"],
            config["top_k_experts"],
            expert_size,
            router,
            activation=mlp.activation,
            name="experts",
        ),
        moe_input_norm=NormSpec("pre_feedforward_layernorm_2", eps),
        moe_output_norm=NormSpec("post_feedforward_layernorm_2", eps),
        router_scale_name="router.scale",
    )


def _kv_source_layer(config: Mapping[str, Any], types: list[str], index: int) -> int | None:
    """For one of the last `num_kv_shared_layers`, the last layer of its type that has a cache."""
    first_shared = len(types) - int(config["num_kv_shared_layers"])
    if index < first_shared:
        return None
    sources = [source for source in range(first_shared) if types[source] == types[index]]
    if not sources:
        raise ValueError(f"num_kv_shared_layers leaves no {types[index]} layer with a cache of its own")
    return sources[-1]


def _kv_shape(config: Mapping[str, Any], index: int, is_full: bool) -> tuple[int, int]:
    """Returns a layer's head size and its number of KV heads.

    Published configs have "global" fields for the full layers, and transformers saves `per_layer_config`.
    """
    overrides = {}
    if "per_layer_config" in config:
        by_index = {int(key): fields for key, fields in (config["per_layer_config"] or {}).items()}
        overrides = by_index.get(index, {})
        if others := overrides.keys() - _PER_LAYER_FIELDS:
            raise StartupError(f"config.json's per_layer_config sets {min(others)}, which is not supported")
    elif is_full:
        overrides["head_dim"] = config["global_head_dim"]
        if config.get("attention_k_eq_v"):
            overrides["num_key_value_heads"] = config.get("num_global_key_value_heads")
    head_dim = overrides.get("head_dim") or config["head_dim"]
    num_kv_heads = overrides.get("num_key_value_heads") or config["num_key_value_heads"]
    if config["num_attention_heads"] % num_kv_heads:
        raise ValueError(f"{num_kv_heads} KV heads do not divide {config['num_attention_heads']} heads")
    return head_dim, num_kv_heads
