"""The work of a phone photo in Qwen-VL's tower, whose full attention grows with the square of the area."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen_vl import vision_config
from triptych.models.families.qwen_vl.sizing import ImageSizing
from triptych.models.photo_cost import PHOTO_HEIGHT, PHOTO_WIDTH, PhotoCost, vit_layer_flops

_SUGGESTED_MAX_TOKENS = (4096, 2048, 1280, 1024, 768, 512, 256)


def photo_costs(checkpoint: Checkpoint) -> list[PhotoCost]:
    """Returns the cost under the server's settings, then under several values of `max_pixels`."""
    config = vision_config(checkpoint)
    return costs_by_max_pixels(checkpoint, ImageSizing.from_config(config), functools.partial(_flops, config))


def costs_by_max_pixels(
    checkpoint: Checkpoint, sizing: ImageSizing, flops: Callable[[int], int]
) -> list[PhotoCost]:
    """Returns `photo_costs` for any tower with this sizing. `flops` takes a number of patches."""
    photo_patches = PHOTO_WIDTH * PHOTO_HEIGHT // sizing.patch_size**2
    costs = [PhotoCost({}, flops(min(photo_patches, sizing.max_patches(checkpoint))))]
    for num_tokens in _SUGGESTED_MAX_TOKENS:
        settings = {"max_pixels": num_tokens * sizing.pixels_per_token}
        costs.append(PhotoCost(settings, flops(num_tokens * sizing.merge_size**2)))
    return costs


def layer_flops(config: Mapping[str, Any], num_patches: int, num_attended: int) -> int:
    """The floating-point operations of one layer of a tower, whose MLP is gated if it uses SiLU."""
    num_mlp_matrices = 3 if config.get("hidden_act", "silu") == "silu" else 2
    return vit_layer_flops(
        num_patches,
        num_attended=num_attended,
        hidden_size=config["hidden_size"],
        num_mlp_weights=num_mlp_matrices * config["hidden_size"] * config["intermediate_size"],
    )


def full_attention_flops(config: Mapping[str, Any], num_patches: int) -> int:
    """The floating-point operations of a tower in which every layer attends to the whole image."""
    return int(config["depth"]) * layer_flops(config, num_patches, num_attended=num_patches)


def _flops(config: Mapping[str, Any], num_patches: int) -> int:
    patches_per_window = (config["window_size"] // config["patch_size"]) ** 2
    full_layers = config["fullatt_block_indexes"]
    return sum(
        layer_flops(config, num_patches, num_patches if index in full_layers else patches_per_window)
        for index in range(config["depth"])
    )
