"""Text-only Llama, which is also the language model inside Idefics3."""

from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family

# Nested configs are saved without the fields that equal transformers' defaults.
_DEFAULTS = {
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "rms_norm_eps": 1e-6,
    "vocab_size": 32000,
}


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    return _DEFAULTS | config


def describe(checkpoint: Checkpoint) -> Family:
    config = with_defaults(checkpoint.config)
    return Family(
        checkpoint,
        vocab_size=config["vocab_size"],
        context_length=config["max_position_embeddings"],
        language_model="triptych.models.llama.decoder:load",
    )
