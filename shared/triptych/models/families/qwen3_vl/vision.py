"""How Qwen3-VL takes images and video. Qwen3.5 takes them in the same way, without the deepstack features."""

import functools
from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.prompt import Modality
from triptych.models.families.qwen_vl.cost import costs_by_max_pixels, full_attention_flops
from triptych.models.families.qwen_vl.sizing import ImageSizing
from triptych.models.family import ModalitySpec, ResizableImageSpec
from triptych.models.photo_cost import PhotoCost

_DEFAULTS = {
    "deepstack_visual_indexes": [8, 16, 24],
    "depth": 27,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_DEEPSTACK_MODEL_TYPES = ("qwen3_vl", "qwen3_vl_moe")


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the tower's config with defaults."""
    return checkpoint.config_section("vision_config", _DEFAULTS)


def deepstack_layers(checkpoint: Checkpoint) -> list[int]:
    """Returns the indices of the tower's layers whose outputs become further feature sets, in order."""
    if checkpoint.config["model_type"] not in _DEEPSTACK_MODEL_TYPES:
        return []
    config = vision_config(checkpoint)
    indices = config["deepstack_visual_indexes"]
    valid_indices = [index for index in range(config["depth"]) if index in (indices or ())]
    if indices != valid_indices:
        raise ValueError(
            f"vision_config.deepstack_visual_indexes must be a rising list of layers below "
            f"{config['depth']}, not {indices!r}"
        )
    return valid_indices


def vision_modalities(checkpoint: Checkpoint) -> dict[Modality, ModalitySpec]:
    """Describes the processors and the tower, whose tensors must be renamed to start with `visual`."""
    config = vision_config(checkpoint)
    tower = ImageSizing.from_config(config).tower_spec(
        checkpoint,
        implementation=f"{__package__}.tower:Qwen3Tower",
        hidden_size=config["hidden_size"],
        required_biases=r"^visual\.",
    )
    return {
        "image": ResizableImageSpec(
            f"{__package__}.processor:Qwen3Processor", tower, f"{__name__}:photo_costs"
        ),
        "video": ModalitySpec(f"{__package__}.video:Qwen3VideoProcessor", tower),
    }


def photo_costs(checkpoint: Checkpoint) -> list[PhotoCost]:
    """Returns a phone photo's cost under the server's settings, then under several values of `max_pixels`."""
    config = vision_config(checkpoint)
    flops = functools.partial(full_attention_flops, config)
    return costs_by_max_pixels(checkpoint, ImageSizing.from_config(config), flops)
