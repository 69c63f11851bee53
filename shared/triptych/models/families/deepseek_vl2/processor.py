"""Pads a picture to the grid of tiles that keeps most of it, and adds a view of the whole."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image as Pillow
from PIL.Image import Image

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.deepseek_vl2 import vision_config
from triptych.models.families.deepseek_vl2.tower import MERGE
from triptych.models.pixels import normalised
from triptych.models.processing import ImageLayout

_GREY, _MOST_TILED_PICTURES = (127, 127, 127), 2


class DeepseekProcessor:
    image_token = "<image>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = vision_config(checkpoint)
        self._edge = int(config["image_size"])
        self._side = -(-(self._edge // int(config["patch_size"])) // MERGE)
        self._sizes = [
            tuple(each) for each in checkpoint.config.get("candidate_resolutions") or [[self._edge] * 2]
        ]
        self.settings: Mapping[str, Any] = {
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "sizes": self._sizes,
        }

    def options(self, overrides: Mapping[str, Any], low_detail: bool, pictures: int) -> Mapping[str, Any]:
        for name in overrides:
            raise ValueError(f"cannot use {name[:40]}; this model takes no settings")
        return {"is_tiled": not low_detail and pictures <= _MOST_TILED_PICTURES}

    def layout(self, width: int, height: int, options: Mapping[str, Any]) -> ImageLayout:
        across, down = (side // self._edge * self._side for side in self._size(width, height, options))
        rows = self._side * (self._side + 1) + 1 + down * (across + 1)
        return ImageLayout(self.image_token * rows, rows)

    def tiles(self, image: Image, options: Mapping[str, Any]) -> NDArray[np.float32]:
        width, height = self._size(*image.size, options)
        sheet = Pillow.new("RGB", (width, self._edge + height), _GREY)
        _fit(image, sheet, 0, self._edge, self._edge)
        _fit(image, sheet, self._edge, width, height)
        return normalised(sheet, self.settings)[None]

    def _size(self, width: int, height: int, options: Mapping[str, Any]) -> tuple[int, ...]:
        def merit(size: tuple[int, ...]) -> tuple[int, int]:
            scale = min(size[0] / width, size[1] / height)
            return min(int(width * scale) * int(height * scale), width * height), -size[0] * size[1]

        return max(self._sizes, key=merit) if options["is_tiled"] else (self._edge, self._edge)


def _fit(image: Image, sheet: Image, top: int, width: int, height: int) -> None:
    """As ImageOps.pad, which fails on a picture that shrinks to less than a pixel."""
    scale = min(width / image.width, height / image.height)
    fitted = image.resize(
        (max(round(image.width * scale), 1), max(round(image.height * scale), 1)), Pillow.Resampling.BICUBIC
    )
    sheet.paste(fitted, (round((width - fitted.width) / 2), top + round((height - fitted.height) / 2)))
