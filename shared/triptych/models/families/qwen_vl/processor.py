"""Qwen-VL's image processor, which resizes an image to a whole number of tokens within a range of areas."""

import math
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image, Resampling
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen_vl import vision_config
from triptych.models.families.qwen_vl.sizing import MAX_TOKENS, ImageSizing
from triptych.models.pixels import CLIP_MEAN, CLIP_STD, normalize_image
from triptych.models.processing import (
    ImageAttachment,
    MediaInputs,
    MediaItem,
    MediaLayout,
    MediaProcessor,
    ProcessorOptions,
    float32_bytes,
)

_DEFAULT_SETTINGS = {
    "image_mean": CLIP_MEAN,
    "image_std": CLIP_STD,
}
_SIZE_ALIASES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
"""The keys of a `size` setting, which hold areas in this family, and the options that they stand for."""
_LOW_DETAIL_TOKENS = 256
_MAX_ASPECT_RATIO = 200


class QwenProcessor(MediaProcessor[ImageAttachment]):
    """Makes one item of an image, whose tokens form a grid for M-RoPE."""

    placeholder_token = "<|image_pad|>"
    embed_token = "<|image_pad|>"
    override_names = ("size", "min_pixels", "max_pixels")

    def __init__(self, checkpoint: Checkpoint) -> None:
        sizing = self._read_sizing(checkpoint)
        self.sizing = sizing
        saved = checkpoint.image_processor_config
        saved_limits = {name: saved[name] for name in self.override_names if saved.get(name)}
        self.default_limits = {
            "min_pixels": sizing.default_min_tokens * sizing.pixels_per_token,
            "max_pixels": sizing.default_max_tokens * sizing.pixels_per_token,
        }
        self.default_limits |= flatten_size(saved_limits)
        self.settings = {name: saved.get(name, default) for name, default in _DEFAULT_SETTINGS.items()}

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        requested = flatten_size(overrides)
        max_area = MAX_TOKENS * self.sizing.pixels_per_token
        for name, value in requested.items():
            if name not in self.default_limits or type(value) is not int or not 0 < value <= max_area:
                raise ValueError(
                    f"cannot use {name[:40]}={value!r:.80}; "
                    f"this model takes min_pixels and max_pixels, up to {max_area}"
                )
        if low_detail:
            max_area = _LOW_DETAIL_TOKENS * self.sizing.pixels_per_token
        limits = self.default_limits | requested
        max_pixels = min(limits["max_pixels"], max_area)
        return {"min_pixels": min(limits["min_pixels"], max_pixels), "max_pixels": max_pixels}

    def layout(self, image: ImageAttachment, options: ProcessorOptions) -> MediaLayout:
        width, height = self.target_size(image.width, image.height, options)
        grid_width = width // self.sizing.token_size
        grid_height = height // self.sizing.token_size
        item = MediaItem(
            modality="image",
            key=image.cache_key(options),
            num_tokens=grid_width * grid_height,
            num_input_bytes=float32_bytes(3, height, width),
            preprocess=lambda: self.preprocess(image.decode(), options),
            grid_width=grid_width,
        )
        return MediaLayout(text=self.embed_token * item.num_tokens, items=(item,))

    def preprocess(self, image: Image, options: ProcessorOptions) -> MediaInputs:
        """Returns `pixel_values` of shape [1, 3, height, width]. The tower splits them into patches."""
        resized = image.resize(self.target_size(image.width, image.height, options), Resampling.BICUBIC)
        pixel_values = normalize_image(resized, self.settings["image_mean"], self.settings["image_std"])
        return {"pixel_values": pixel_values[None]}

    def target_size(self, width: int, height: int, options: ProcessorOptions) -> tuple[int, int]:
        """Returns the (width, height) to resize to, each a multiple of a token's side."""
        # The authors refuse a thinner image. Here it is stretched.
        min_side = math.ceil(max(width, height) / _MAX_ASPECT_RATIO)
        height, width = self._smart_resize(max(height, min_side), max(width, min_side), options)
        return width, height

    def _smart_resize(self, height: int, width: int, options: ProcessorOptions) -> tuple[int, int]:
        """Returns the (height, width) that the authors' processor resizes to."""
        size: tuple[int, int] = smart_resize(height, width, self.sizing.token_size, **options)
        return size

    def _read_sizing(self, checkpoint: Checkpoint) -> ImageSizing:
        return ImageSizing.from_config(vision_config(checkpoint))


def flatten_size(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrites a nested `size` as `min_pixels` and `max_pixels`, unless those are given too."""
    size = settings.get("size")
    if not isinstance(size, dict):
        return dict(settings)
    from_size = {str(_SIZE_ALIASES.get(name, name)): value for name, value in size.items()}
    others = {name: value for name, value in settings.items() if name != "size"}
    return from_size | others
