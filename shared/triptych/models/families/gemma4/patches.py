"""How Gemma 4's image encoders take an image, and cut it into patches."""

import math

from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.kv_cache_spec import cdiv
from triptych.models.families.gemma4.vision_config import server_token_budget, vision_config
from triptych.models.towers.interface import InputSpec
from triptych.models.towers.vit import patchify


def pixel_values_spec(checkpoint: Checkpoint) -> InputSpec:
    """Describes an image of whole output tokens."""
    config = vision_config(checkpoint)
    token_size = int(config["patch_size"] * config["pooling_kernel_size"])
    budget = server_token_budget(checkpoint)
    num_rows = math.isqrt(budget)
    max_shape = (3, num_rows * token_size, cdiv(budget, num_rows) * token_size)
    return InputSpec(min_shape=(3, token_size, token_size), max_shape=max_shape, size_multiple=token_size)


def patchify_channels_last(pixels: Tensor, patch_size: int) -> Tensor:
    """Cuts [3, height, width] into [rows, columns, patch_size ** 2 * 3], with a pixel's channels adjacent."""
    patches: Tensor = patchify(pixels, patch_size).unflatten(2, (3, -1))
    return patches.transpose(2, 3).flatten(2)


def add_positions(grid: Tensor, column_table: Tensor, row_table: Tensor) -> None:
    """Adds to each patch of a [rows, columns, width] grid the embeddings of its column and its row."""
    num_rows, num_columns, _ = grid.shape
    grid += column_table[:num_columns].to(grid.dtype) + row_table[:num_rows, None].to(grid.dtype)
