"""The work of a phone photo in Aria's tower, which depends on the size of a crop and on splitting."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.kv_cache_spec import cdiv
from triptych.models.families.idefics3 import vision_config
from triptych.models.photo_cost import PHOTO_HEIGHT, PHOTO_WIDTH, PhotoCost, siglip_flops

_SPLIT_SIZE = (1470, 980)
"""The (width, height) to which the default `split_resolutions` pad a photo."""


def photo_costs(checkpoint: Checkpoint) -> list[PhotoCost]:
    """Returns the cost under the server's settings, then for one crop of each size."""
    config = vision_config(checkpoint)
    settings = {**checkpoint.image_processor_config, **checkpoint.processor_overrides}
    choices = [{"max_image_size": size, "split_image": False} for size in (980, 490)]
    return [PhotoCost(each, _flops(config, settings | each)) for each in [{}, *choices]]


def _flops(config: Mapping[str, Any], settings: Mapping[str, Any]) -> int:
    crop_size = 490 if settings.get("max_image_size") == 490 else 980
    width, height = _SPLIT_SIZE if settings.get("split_image") else (PHOTO_WIDTH, PHOTO_HEIGHT)
    step = crop_size if settings.get("split_image") else width
    flops = 0
    for top in range(0, height, step):
        for left in range(0, width, step):
            # A crop is scaled until its longer side fills the square. The tower skips the padding.
            short_side, long_side = sorted([min(step, width - left), min(step, height - top)])
            num_rows = cdiv(crop_size * short_side // long_side, config["patch_size"])
            flops += siglip_flops(config, num_rows * (crop_size // config["patch_size"]))
    return flops
