"""The work of a phone photo in Gemma 3's tower, which only pan and scan changes."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.gemma3 import vision_config
from triptych.models.photo_cost import PhotoCost, siglip_flops

_PAN_AND_SCAN_VIEWS = 3
"""The whole photo and its two halves."""


def photo_costs(checkpoint: Checkpoint) -> list[PhotoCost]:
    """Returns the cost under the server's settings, then without pan and scan."""
    config = vision_config(checkpoint)
    view_flops = siglip_flops(config, (config["image_size"] // config["patch_size"]) ** 2)
    settings = {**checkpoint.image_processor_config, **checkpoint.processor_overrides}
    num_views = _PAN_AND_SCAN_VIEWS if settings.get("do_pan_and_scan") else 1
    return [PhotoCost({}, num_views * view_flops), PhotoCost({"do_pan_and_scan": False}, view_flops)]
