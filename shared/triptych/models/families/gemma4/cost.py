"""The work of a phone photo in Gemma 4's tower, which its token budget decides."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.gemma4.vision_config import TOKEN_BUDGETS, server_token_budget, vision_config
from triptych.models.photo_cost import PhotoCost, vit_layer_flops


def photo_costs(checkpoint: Checkpoint) -> list[PhotoCost]:
    """Returns the cost under the server's settings, then under each value of `max_soft_tokens`."""
    config = vision_config(checkpoint)
    costs = [PhotoCost({"max_soft_tokens": budget}, _flops(config, budget)) for budget in TOKEN_BUDGETS]
    return [PhotoCost({}, _flops(config, server_token_budget(checkpoint))), *costs]


def _flops(config: Mapping[str, Any], budget: int) -> int:
    """The operations for an image that fills its budget. A photo falls short of it by a few percent."""
    num_patches = budget * config["pooling_kernel_size"] ** 2
    layer_flops = vit_layer_flops(
        num_patches,
        num_attended=num_patches,
        hidden_size=config["hidden_size"],
        num_mlp_weights=3 * config["hidden_size"] * config["intermediate_size"],
    )
    return int(config["num_hidden_layers"] * layer_flops)
