"""The layers of Whisper's two halves, which differ only in cross-attention."""

from typing import Literal

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.kernels.interface import Norm
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.towers.legacy import Attention, CrossAttention, Layer, Shape

_EPSILON = 1e-5


def load_half(root: WeightLoader, half: Literal["encoder", "decoder"]) -> tuple[Shape, list[Layer], Norm]:
    """The half's shape, its layers and its final norm."""
    config, body = root.checkpoint.config_section("", {}), root.child(f"model.{half}")
    hidden, heads = config["d_model"], config[f"{half}_attention_heads"]
    shape = Shape.split(hidden, config[f"{half}_ffn_dim"], heads)
    activation = get_activation(config.get("activation_function", "gelu"))
    layers = [
        Layer(
            layer.layer_norm("self_attn_layer_norm", hidden, _EPSILON),
            Attention(
                layer.child("self_attn").linear(
                    {"q_proj": hidden, "k_proj": hidden, "v_proj": hidden}, hidden
                ),
                hidden,
            ),
            layer.linear({"self_attn.out_proj": hidden}, hidden),
            layer.layer_norm("final_layer_norm", hidden, _EPSILON),
            layer.linear({"fc1": shape.intermediate}, hidden, activation),
            layer.linear({"fc2": hidden}, shape.intermediate),
            _cross_attention(layer, hidden, _watched_heads(root.checkpoint, index))
            if half == "decoder"
            else None,
        )
        for index, layer in enumerate(body.child(f"layers.{i}") for i in range(config[f"{half}_layers"]))
    ]
    return shape, layers, body.layer_norm("layer_norm", hidden, _EPSILON)


def _watched_heads(checkpoint: Checkpoint, layer: int) -> tuple[int, ...]:
    layers, heads = checkpoint.config["decoder_layers"], checkpoint.config["decoder_attention_heads"]
    listed = checkpoint.generation_config.get("alignment_heads")
    if listed and all(each < layers and head < heads for each, head in listed):
        return tuple(head for each, head in listed if each == layer)
    # The authors' fallback. A distilled model may still list the heads of its teacher.
    return tuple(range(heads)) if layer >= layers // 2 else ()


def _cross_attention(layer: WeightLoader, hidden: int, watched: tuple[int, ...]) -> CrossAttention:
    attention = layer.child("encoder_attn")
    return CrossAttention(
        layer.layer_norm("encoder_attn_layer_norm", hidden, _EPSILON),
        attention.linear({"q_proj": hidden}, hidden),
        attention.linear({"k_proj": hidden, "v_proj": hidden}, hidden),
        attention.linear({"out_proj": hidden}, hidden),
        watched,
    )
