"""Qwen2-VL and Qwen2.5-VL: a picture keeps its own size, and its tokens have rows and columns."""

from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family, TokenizerOverrides
from triptych.models.text_config import LLAMA_DEFAULTS, TextConfig, rope_of

MAX_TOKENS = 16_384
"""For one picture, as in the published settings."""
_TEXT_DEFAULTS = LLAMA_DEFAULTS | {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_VISION_DEFAULTS = {
    "depth": 32,
    "embed_dim": 1280,
    "fullatt_block_indexes": [7, 15, 23, 31],
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "window_size": 112,
}
_RENAMES = ((r"^model\.visual\.", "visual."), (r"^model\.language_model\.", "model."))
_TASK_TOKENS = tuple(
    f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end")
)


def vision_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """In Qwen2.5-VL's terms."""
    config = checkpoint.config_section("vision_config", _VISION_DEFAULTS)
    if checkpoint.config["model_type"] == "qwen2_5_vl":
        return config
    return config | {
        "hidden_act": config.get("hidden_act", "quick_gelu"),
        "hidden_size": config["embed_dim"],
        "intermediate_size": config["embed_dim"] * config.get("mlp_ratio", 4),
        "fullatt_block_indexes": range(config["depth"]),
    }


def _most_patches(checkpoint: Checkpoint) -> int:
    config, pixels = vision_config(checkpoint), checkpoint.processor_overrides.get("max_pixels")
    most: int = MAX_TOKENS * config["spatial_merge_size"] ** 2
    return min(pixels // int(config["patch_size"]) ** 2, most) if type(pixels) is int and pixels > 0 else most


def describe(checkpoint: Checkpoint) -> Family:
    checkpoint.rename(_RENAMES)
    # Published configs are flat, and transformers saves them nested.
    text = checkpoint.config_section(
        "text_config" if checkpoint.config.get("text_config") else "", _TEXT_DEFAULTS
    )
    may_tie = bool(text.get("tie_word_embeddings") or checkpoint.config.get("tie_word_embeddings"))
    return Family(
        checkpoint,
        TextConfig.like_llama(
            text, may_tie=may_tie, rope_axes=tuple(rope_of(text).get("mrope_section", (16, 24, 24)))
        ),
        media="image",
        tower="triptych.models.families.qwen_vl.tower:QwenTower",
        preprocessor="triptych.models.families.qwen_vl.processor:QwenProcessor",
        biased=r"^visual\.|\.[qkv]_proj$",
        tower_prefixes=("visual.",),
        tower_width=vision_config(checkpoint)["hidden_size"],
        picture_rows=_most_patches(checkpoint),
        tokenizer_overrides=TokenizerOverrides(task_tokens=_TASK_TOKENS),
    )
