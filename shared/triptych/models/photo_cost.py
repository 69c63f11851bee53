"""The work of encoding a phone photo, by which an encoder tells at start that images will be slow.

The figures come from configs alone, since an encoder has no image processor. They count a tower's layers,
and leave out its patch embedding and its projector, which add a few percent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PHOTO_WIDTH = 4032
PHOTO_HEIGHT = 3024


@dataclass(frozen=True)
class PhotoCost:
    """The floating-point operations that a tower spends on a phone photo under some processor settings."""

    mm_processor_kwargs: Mapping[str, Any]
    flops: int


def vit_layer_flops(num_tokens: int, *, num_attended: int, hidden_size: int, num_mlp_weights: int) -> int:
    """The floating-point operations of one layer for `num_tokens`, each attending to `num_attended`."""
    num_weights = 4 * hidden_size**2 + num_mlp_weights
    attention_multiplications = 2 * num_attended * hidden_size
    return int(2 * num_tokens * (num_weights + attention_multiplications))


def siglip_flops(config: Mapping[str, Any], num_patches: int) -> int:
    """The floating-point operations of SigLIP's layers for one crop."""
    layer_flops = vit_layer_flops(
        num_patches,
        num_attended=num_patches,
        hidden_size=config["hidden_size"],
        num_mlp_weights=2 * config["hidden_size"] * config["intermediate_size"],
    )
    return int(config["num_hidden_layers"] * layer_flops)
