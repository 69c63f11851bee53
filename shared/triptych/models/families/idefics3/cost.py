"""The work of a phone photo in Idefics3's tower, which grows with the number of crops."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.kv_cache_spec import cdiv
from triptych.models.families.idefics3 import vision_config
from triptych.models.photo_cost import PHOTO_HEIGHT, PHOTO_WIDTH, PhotoCost, siglip_flops

_DEFAULT_CROPS_ACROSS = 4


def photo_costs(checkpoint: Checkpoint) -> list[PhotoCost]:
    """Returns the cost under the server's settings, then under sizes of a whole number of crops."""
    config = vision_config(checkpoint)
    crop_size = int(config["image_size"])
    crop_flops = siglip_flops(config, (crop_size // config["patch_size"]) ** 2)
    settings = {**checkpoint.image_processor_config, **checkpoint.processor_overrides}
    choices = [{"size": {"longest_edge": count * crop_size}} for count in range(_DEFAULT_CROPS_ACROSS, 0, -1)]
    return [PhotoCost(each, crop_flops * _num_crops(settings | each, crop_size)) for each in [{}, *choices]]


def _num_crops(settings: Mapping[str, Any], crop_size: int) -> int:
    match settings:
        case {"do_image_splitting": False}:
            num_columns = 1
        case {"size": {"longest_edge": int(longest_edge)}}:
            num_columns = cdiv(longest_edge, crop_size)
        case _:
            num_columns = _DEFAULT_CROPS_ACROSS
    if num_columns == 1:
        return 1
    # The whole image is one more crop.
    return num_columns * cdiv(num_columns * PHOTO_HEIGHT, PHOTO_WIDTH) + 1
