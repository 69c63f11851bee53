"""CLIP, which embeds texts and images in one space. It runs in the encoder alone."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.dual_encoder import describe_dual_encoder
from triptych.models.family import Family

_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "num_hidden_layers": 12}
_TEXT_DEFAULTS = _DEFAULTS | {
    "eos_token_id": 49407,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "max_position_embeddings": 77,
    "num_attention_heads": 8,
    "vocab_size": 49408,
}
_VISION_DEFAULTS = _DEFAULTS | {
    "hidden_size": 768,
    "image_size": 224,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "patch_size": 32,
}


def text_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.config_section("text_config", _TEXT_DEFAULTS)


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.config_section("vision_config", _VISION_DEFAULTS)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a checkpoint with both of CLIP's towers."""
    vision = vision_config(checkpoint)
    return describe_dual_encoder(
        checkpoint,
        text_config(checkpoint),
        vision,
        width=checkpoint.config_section("", {"projection_dim": 512})["projection_dim"],
        num_patches=(vision["image_size"] // vision["patch_size"]) ** 2 + 1,
        text_tower=f"{__name__}.towers:ClipTextTower",
        image_tower=f"{__name__}.towers:ClipImageTower",
        processor=f"{__name__}.processor:ClipProcessor",
    )
