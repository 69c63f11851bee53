"""Whisper: a tower over 30 s of log-mel frames, and a decoder that cross-attends to its output."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family, ModalitySpec, TowerSpec
from triptych.models.specs import (
    AttentionSpec,
    CrossAttentionSpec,
    LanguageModelSpec,
    LayerSpec,
    MLPSpec,
    NormSpec,
)

_REQUIRED_BIASES = r"^model\.(?!.*k_proj$)"


def layer_norm(name: str) -> NormSpec:
    """Describes one of Whisper's LayerNorms."""
    return NormSpec(name, eps=1e-5, is_layer_norm=True)


def whisper_layer(config: Mapping[str, Any], part: Literal["encoder", "decoder"]) -> LayerSpec:
    """Describes a layer of the encoder or, but for its cross-attention, of the decoder."""
    hidden_size = config["d_model"]
    num_heads = config[f"{part}_attention_heads"]
    return LayerSpec(
        mixer_norm=layer_norm("self_attn_layer_norm"),
        mixer=AttentionSpec.multi_head(hidden_size, num_heads, output_name="out_proj"),
        mlp_norm=layer_norm("final_layer_norm"),
        mlp=MLPSpec(
            intermediate_size=config[f"{part}_ffn_dim"],
            activation=config.get("activation_function", "gelu"),
            gate_name=None,
            up_name="fc1",
            down_name="fc2",
        ),
    )


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Whisper checkpoint."""
    config = checkpoint.config_section("", {})
    layer = whisper_layer(config, "decoder")
    layers = []
    for index in range(config["decoder_layers"]):
        cross_attention = CrossAttentionSpec(
            name="encoder_attn",
            norm=layer_norm("encoder_attn_layer_norm"),
            num_encoder_tokens=config["max_source_positions"],
            alignment_heads=_alignment_heads(checkpoint, index),
        )
        layers.append(replace(layer, cross_attention=cross_attention))
    language_model = LanguageModelSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["d_model"],
        max_position_embeddings=config["max_target_positions"],
        layers=tuple(layers),
        final_norm=layer_norm("layer_norm"),
        prefix="model.decoder",
        lm_head_name="proj_out",
        tie_word_embeddings=True,
        position_embedding_name="embed_positions",
        required_biases=_REQUIRED_BIASES,
    )
    tower = TowerSpec(
        implementation=f"{__name__}.tower:WhisperTower",
        weight_prefixes=("model.encoder.",),
        hidden_size=config["d_model"],
        required_biases=_REQUIRED_BIASES,
        max_output_tokens=config["max_source_positions"],
    )
    audio = ModalitySpec(f"{__name__}.processor:WhisperProcessor", tower)
    return Family(checkpoint, language_model, {"audio": audio})


def _alignment_heads(checkpoint: Checkpoint, layer_index: int) -> tuple[int, ...]:
    """The cross-attention heads of one decoder layer that give word timestamps."""
    num_layers = checkpoint.config["decoder_layers"]
    num_heads = checkpoint.config["decoder_attention_heads"]
    listed = checkpoint.generation_config.get("alignment_heads")
    # A distilled model may still list the heads of its teacher, which it does not have.
    if listed and all(layer < num_layers and head < num_heads for layer, head in listed):
        return tuple(head for layer, head in listed if layer == layer_index)
    # The authors' fallback is every head of the upper half of the layers.
    return tuple(range(num_heads)) if layer_index >= num_layers // 2 else ()
