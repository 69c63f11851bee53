"""Llama's tensors, read into the stack."""

from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.kernels.interface import Activation, Kernels
from triptych.models.language_model import LanguageModel
from triptych.models.llama import with_defaults
from triptych.models.loader import Loader
from triptych.models.rotary import rotary_table
from triptych.models.stack import Layer, Shape, Stack

_NORMS = "input_layernorm", "post_attention_layernorm"


def load(checkpoint: Checkpoint, kernels: Kernels, max_rows: int) -> LanguageModel:
    return load_llama(checkpoint, kernels, max_rows, "model", checkpoint.config)


def load_llama(
    checkpoint: Checkpoint,
    kernels: Kernels,
    max_rows: int,
    prefix: str,
    config: dict[str, Any],
    window: int = 0,
) -> LanguageModel:
    root = Loader(checkpoint, kernels, few_rows=True)
    config, body = with_defaults(config), root.under(prefix)
    if config["hidden_act"] != "silu":
        raise StartupError(f"config.json names the activation {config['hidden_act']!r}; supported: silu")
    hidden, heads, epsilon = config["hidden_size"], config["num_attention_heads"], config["rms_norm_eps"]
    shape = Shape(
        hidden,
        config["intermediate_size"],
        heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or hidden // heads,
    )
    rotary = rotary_table(config, shape.head_size, config["max_position_embeddings"]).to(kernels.dtype)
    layers = [
        load_layer(body.under(f"layers.{i}"), shape, epsilon) for i in range(config["num_hidden_layers"])
    ]
    tokens = body.table("embed_tokens", config["vocab_size"], hidden)
    may_tie = config.get("tie_word_embeddings") or checkpoint.config.get("tie_word_embeddings")
    tied = may_tie and not root.has("lm_head.weight")
    head = root.pack(tokens) if tied else root.linear({"lm_head": len(tokens)}, hidden)
    stack = Stack(kernels, shape, layers, max_rows, rotary)
    return LanguageModel(stack, tokens, body.rms_norm("norm", hidden, epsilon), head, window=window)


def load_layer(layer: Loader, shape: Shape, epsilon: float, norms: tuple[str, str] = _NORMS) -> Layer:
    attention, mlp, hidden = layer.under("self_attn"), layer.under("mlp"), shape.hidden
    return Layer(
        layer.rms_norm(norms[0], hidden, epsilon),
        attention.linear(
            {"q_proj": shape.query_width, "k_proj": shape.kv_width, "v_proj": shape.kv_width}, hidden
        ),
        attention.linear({"o_proj": hidden}, shape.query_width),
        layer.rms_norm(norms[1], hidden, epsilon),
        mlp.linear(
            {"gate_proj": shape.intermediate, "up_proj": shape.intermediate}, hidden, Activation.SWIGLU
        ),
        mlp.linear({"down_proj": hidden}, shape.intermediate),
    )
