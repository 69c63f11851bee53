"""Resizes a picture to whole tokens, within a range of areas."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen_vl import MAX_TOKENS, vision_config
from triptych.models.pixels import normalised
from triptych.models.processing import ImageLayout

_DEFAULTS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_SIZE_NAMES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
_LOW_DETAIL_TOKENS, _LONGEST_ASPECT = 256, 200


class QwenProcessor:
    image_token = "<|image_pad|>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, saved = vision_config(checkpoint), checkpoint.image_processor_config
        self._edge = int(config["patch_size"] * config["spatial_merge_size"])
        areas = _areas({name: saved[name] for name in ("size", *_SIZE_NAMES.values()) if saved.get(name)})
        self._areas = {"min_pixels": 4 * self._edge**2, "max_pixels": 1280 * self._edge**2} | areas
        self.settings: Mapping[str, Any] = {
            name: saved.get(name, default) for name, default in _DEFAULTS.items()
        }

    def options(self, overrides: Mapping[str, Any], low_detail: bool, pictures: int) -> Mapping[str, Any]:
        areas, most = _areas(overrides), MAX_TOKENS * self._edge**2
        for name, value in areas.items():
            if name not in self._areas or type(value) is not int or not 0 < value <= most:
                raise ValueError(
                    f"cannot use {name[:40]}={value!r:.80}; "
                    f"this model takes min_pixels and max_pixels, up to {most}"
                )
        areas = self._areas | areas
        largest = min(areas["max_pixels"], _LOW_DETAIL_TOKENS * self._edge**2 if low_detail else most)
        return {"min_pixels": min(areas["min_pixels"], largest), "max_pixels": largest}

    def layout(self, width: int, height: int, options: Mapping[str, Any]) -> ImageLayout:
        columns, rows = (side // self._edge for side in self._size(width, height, options))
        return ImageLayout(self.image_token * (rows * columns), rows * columns, columns)

    def tiles(self, image: Image, options: Mapping[str, Any]) -> NDArray[np.float32]:
        return normalised(image.resize(self._size(*image.size, options), Resampling.BICUBIC), self.settings)[
            None
        ]

    def _size(self, width: int, height: int, options: Mapping[str, Any]) -> tuple[int, int]:
        # The authors refuse a thinner picture. Here it is stretched.
        least = -(-max(width, height) // _LONGEST_ASPECT)
        height, width = smart_resize(max(height, least), max(width, least), self._edge, **options)
        return width, height


def _areas(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(size := given.get("size"), dict):
        return dict(given)
    others = {name: value for name, value in given.items() if name != "size"}
    return {str(_SIZE_NAMES.get(name, name)): value for name, value in size.items()} | others
