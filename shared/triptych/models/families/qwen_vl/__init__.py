"""Qwen2-VL and Qwen2.5-VL: images at their own resolution, and M-RoPE positions for their tokens."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family, ResizableImageSpec, TokenizerOverrides, VariableLengthTowerSpec
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model, qwen_windows, rope_parameters

MAX_TOKENS = 16_384
"""The most tokens for one image, as in the published processor settings."""
DEFAULT_MAX_TOKENS = 1280
"""transformers' limit, for a checkpoint that has none."""
_TEXT_DEFAULTS = LLAMA_DEFAULTS | {
    "max_position_embeddings": 32768,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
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


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the tower's config with defaults, under Qwen2.5-VL's field names for both generations."""
    config = checkpoint.config_section("vision_config", _VISION_DEFAULTS)
    if checkpoint.config["model_type"] == "qwen2_5_vl":
        return config
    shared_names = ("depth", "num_heads", "patch_size", "spatial_merge_size", "temporal_patch_size")
    return {name: config[name] for name in shared_names} | {
        "hidden_act": config.get("hidden_act", "quick_gelu"),
        "hidden_size": config["embed_dim"],
        "intermediate_size": config["embed_dim"] * config.get("mlp_ratio", 4),
        "fullatt_block_indexes": range(config["depth"]),
        "window_size": _VISION_DEFAULTS["window_size"],
        "rope_parameters": rope_parameters(config),
    }


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Qwen2-VL or Qwen2.5-VL checkpoint."""
    checkpoint.set_tensor_renames(_RENAMES)
    # Published configs are flat, and transformers saves them nested.
    section = "text_config" if checkpoint.config.get("text_config") else ""
    config = checkpoint.config_section(section, _TEXT_DEFAULTS)
    mrope_section = tuple(rope_parameters(config).get("mrope_section", (16, 24, 24)))
    is_tied = bool(config.get("tie_word_embeddings") or checkpoint.config.get("tie_word_embeddings"))
    language_model = llama_model(
        config,
        [
            llama_layer(config, sliding_window=window, mrope_section=mrope_section)
            for window in qwen_windows(config)
        ],
        tie_word_embeddings=is_tied,
        required_biases=r"\.[qkv]_proj$",
    )
    vision = vision_config(checkpoint)
    tower = VariableLengthTowerSpec(
        implementation=f"{__name__}.tower:QwenTower",
        weight_prefixes=("visual.",),
        hidden_size=vision["hidden_size"],
        required_biases=r"^visual\.",
        max_sequence_length=_max_patches(checkpoint),
        max_requested_length=MAX_TOKENS * vision["spatial_merge_size"] ** 2,
        max_output_tokens=MAX_TOKENS,
    )
    return Family(
        checkpoint,
        language_model,
        {
            "image": ResizableImageSpec(
                f"{__name__}.processor:QwenProcessor", tower, f"{__name__}.cost:photo_costs"
            )
        },
        TokenizerOverrides(task_tokens=_TASK_TOKENS),
    )


def _max_patches(checkpoint: Checkpoint) -> int:
    """The most patches in one image, under the server's `max_pixels` if it has one."""
    config = vision_config(checkpoint)
    max_patches: int = MAX_TOKENS * config["spatial_merge_size"] ** 2
    max_pixels = checkpoint.processor_overrides.get("max_pixels")
    if type(max_pixels) is int and max_pixels > 0:
        return min(max_pixels // int(config["patch_size"]) ** 2, max_patches)
    return max_patches
