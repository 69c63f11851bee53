"""Muse Glimmer's image processor on Pillow. transformers has only one that needs torchvision."""

import math
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Resampling
from transformers.feature_extraction_utils import BatchFeature
from transformers.image_processing_backends import PilBackend
from transformers.image_utils import SizeDict
from transformers.processing_utils import ImagesKwargs


class _Kwargs(ImagesKwargs, total=False):
    patch_size: int
    temporal_patch_size: int
    merge_size: int
    max_image_tokens: int


def token_grid(height: int, width: int, token_side: int, max_tokens: int) -> tuple[int, int]:
    """Returns the (rows, columns) of at most `max_tokens` that keep an image's size and shape best."""
    rows = height / token_side
    columns = width / token_side
    if rows * columns > max_tokens:
        aspect_ratio = columns / rows
        rows = (max_tokens / aspect_ratio) ** 0.5
        columns = rows * aspect_ratio
    roundings = (math.floor, math.ceil)
    # A set, since transformers breaks ties by a set's order.
    grids = {(first(rows), second(columns)) for first in roundings for second in roundings}
    allowed = [grid for grid in grids if 1 <= grid[0] * grid[1] <= max_tokens]
    if not allowed:
        return max(round(rows), 1), max(round(columns), 1)
    return min(allowed, key=lambda grid: abs(grid[0] / grid[1] - height / width))


class MuseGlimmerImageProcessorPil(PilBackend):
    """Makes `pixel_values`, with a row for each patch in reading order, and `image_grid_thw`."""

    valid_kwargs = _Kwargs
    model_input_names: ClassVar = ["pixel_values", "image_grid_thw"]  # type: ignore[misc]
    resample = Resampling.LANCZOS
    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    rescale_factor = 1 / 255
    image_mean = image_std = (0.5, 0.5, 0.5)
    patch_size = 14
    temporal_patch_size = 2
    merge_size = 2
    max_image_tokens = 4096

    def _validate_preprocess_kwargs(self, **options: Any) -> None:  # type: ignore[override]
        # The back end demands a fixed `size` for resizing.
        options["do_resize"] = False
        super()._validate_preprocess_kwargs(**options)

    def _preprocess(self, images: list[np.ndarray], **options: Any) -> BatchFeature:  # type: ignore[override]
        [image] = images
        side = options["patch_size"]
        if options["do_resize"]:
            token_side = side * options["merge_size"]
            rows, columns = token_grid(
                image.shape[1], image.shape[2], token_side, options["max_image_tokens"]
            )
            size = SizeDict(height=rows * token_side, width=columns * token_side)
            image = self.resize(image, size, options["resample"])
        if options["do_rescale"]:
            image = self.rescale(image, options["rescale_factor"])
        if options["do_normalize"]:
            image = self.normalize(image, options["image_mean"], options["image_std"])

        rows = image.shape[1] // side
        columns = image.shape[2] // side
        patches = (
            image.reshape(3, rows, side, columns, side).transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1)
        )
        # A still image stands for every frame of a temporal patch.
        pixel_values = np.tile(patches, options["temporal_patch_size"])
        tensors = {"pixel_values": pixel_values, "image_grid_thw": np.array([[1, rows, columns]])}
        return BatchFeature(tensors, tensor_type=options["return_tensors"])
