"""Fits a picture, or each crop of it, into a square of 490 or 980 pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from transformers.models.aria.image_processing_pil_aria import AriaImageProcessorPil

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.aria import queries_by_patches
from triptych.models.processing import ImageLayout

_SAVED = ("image_mean", "image_std", "max_image_size", "min_image_size", "split_image", "split_resolutions")
_EDGES = (490, 980)


class AriaProcessor:
    image_token = "<|img|>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.image_processor_config
        self._processor = AriaImageProcessorPil(**{name: saved[name] for name in _SAVED if name in saved})
        self.settings: Mapping[str, Any] = self._processor.to_dict()
        patch, counts = (
            checkpoint.config["vision_config"].get("patch_size", 14),
            queries_by_patches(checkpoint),
        )
        self._rows = {edge: counts[(edge // patch) ** 2] for edge in _EDGES}

    def options(self, overrides: Mapping[str, Any], low_detail: bool, pictures: int) -> Mapping[str, Any]:
        for name, value in overrides.items():
            match name, value:
                case ("max_image_size", int(490 | 980)) | ("split_image", bool()):
                    pass
                case _:
                    takes = "max_image_size (490 or 980) and split_image"
                    raise ValueError(f"cannot use {name[:40]}={value!r:.80}; this model takes {takes}")
        if low_detail:
            return {"max_image_size": _EDGES[0], "split_image": False}
        return {
            name: overrides.get(name, getattr(self._processor, name))
            for name in ("max_image_size", "split_image")
        }

    def layout(self, width: int, height: int, options: Mapping[str, Any]) -> ImageLayout:
        rows = (
            self._processor.get_number_of_image_patches(height, width, dict(options))
            * self._rows[options["max_image_size"]]
        )
        return ImageLayout(self.image_token * rows, rows)

    def tiles(self, image: Image, options: Mapping[str, Any]) -> NDArray[np.float32]:
        output = self._processor([image], **options)
        return np.concatenate(
            [output["pixel_values"], output["pixel_mask"][:, None]], axis=1, dtype=np.float32
        )
