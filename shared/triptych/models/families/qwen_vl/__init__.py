"""Qwen2-VL and Qwen2.5-VL: images at their own resolution, and M-RoPE positions for their tokens."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen_vl.sizing import ImageSizing
from triptych.models.family import Family, ModalitySpec, ResizableImageSpec, TokenizerOverrides
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model, qwen_windows, rope_parameters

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
TENSOR_RENAMES = ((r"^model\.visual\.", "visual."), (r"^model\.language_model\.", "model."))
TASK_TOKENS = tuple(f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end"))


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


def has_tied_embeddings(checkpoint: Checkpoint) -> bool:
    """Whether the config ties the head, which releases of transformers say at its top or in `text_config`."""
    sections = (checkpoint.config, checkpoint.config.get("text_config") or {})
    return any(section.get("tie_word_embeddings") for section in sections)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Qwen2-VL or Qwen2.5-VL checkpoint."""
    checkpoint.set_tensor_renames(TENSOR_RENAMES)
    # Published configs are flat, and transformers saves them nested.
    section = "text_config" if checkpoint.config.get("text_config") else ""
    config = checkpoint.config_section(section, _TEXT_DEFAULTS)
    mrope_section = tuple(rope_parameters(config).get("mrope_section", (16, 24, 24)))
    language_model = llama_model(
        config,
        [
            llama_layer(config, sliding_window=window, mrope_section=mrope_section)
            for window in qwen_windows(config)
        ],
        tie_word_embeddings=has_tied_embeddings(checkpoint),
        required_biases=r"\.[qkv]_proj$",
    )
    vision = vision_config(checkpoint)
    tower = ImageSizing.from_config(vision).tower_spec(
        checkpoint,
        implementation=f"{__name__}.tower:QwenTower",
        hidden_size=vision["hidden_size"],
        required_biases=r"^visual\.",
    )
    return Family(
        checkpoint,
        language_model,
        {
            "image": ResizableImageSpec(
                f"{__name__}.processor:QwenProcessor", tower, f"{__name__}.cost:photo_costs"
            ),
            "video": ModalitySpec(f"{__name__}.video:QwenVideoProcessor", tower),
        },
        TokenizerOverrides(task_tokens=TASK_TOKENS),
    )
