"""The work of a phone photo in Qwen-VL's tower, whose full attention grows with the square of the area."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen_vl import DEFAULT_MAX_TOKENS, vision_config
from triptych.models.photo_cost import PHOTO_HEIGHT, PHOTO_WIDTH, PhotoCost, vit_layer_flops

_SUGGESTED_MAX_TOKENS = (4096, 2048, 1280, 1024, 768, 512, 256)


def photo_costs(checkpoint: Checkpoint) -> list[PhotoCost]:
    """Returns the cost under the server's settings, then under several values of `max_pixels`."""
    config = vision_config(checkpoint)
    patch_area = int(config["patch_size"] ** 2)
    token_area = patch_area * int(config["spatial_merge_size"] ** 2)
    max_pixels = (
        _max_pixels(checkpoint.processor_overrides)
        or _max_pixels(checkpoint.image_processor_config)
        or DEFAULT_MAX_TOKENS * token_area
    )
    costs = [PhotoCost({}, _flops(config, min(PHOTO_WIDTH * PHOTO_HEIGHT, max_pixels) // patch_area))]
    for num_tokens in _SUGGESTED_MAX_TOKENS:
        max_pixels = num_tokens * token_area
        costs.append(PhotoCost({"max_pixels": max_pixels}, _flops(config, max_pixels // patch_area)))
    return costs


def _max_pixels(settings: Mapping[str, Any]) -> int:
    """The largest area that processor settings allow, under any of its names. 0 if they give none."""
    match settings:
        case {"max_pixels": int(area)} | {"size": {"max_pixels": int(area)} | {"longest_edge": int(area)}}:
            return area
        case _:
            return 0


def _flops(config: Mapping[str, Any], num_patches: int) -> int:
    patches_per_window = (config["window_size"] // config["patch_size"]) ** 2
    num_mlp_matrices = 3 if config.get("hidden_act", "silu") == "silu" else 2
    return sum(
        vit_layer_flops(
            num_patches,
            num_attended=num_patches if index in config["fullatt_block_indexes"] else patches_per_window,
            hidden_size=config["hidden_size"],
            num_mlp_weights=num_mlp_matrices * config["hidden_size"] * config["intermediate_size"],
        )
        for index in range(config["depth"])
    )
