"""DeepSeek-VL2's image processor, which pads an image to a grid of crops and adds a global view."""

import math

import PIL.Image
from PIL.Image import Image, Resampling

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.deepseek_vl2 import MERGE_SIZE, vision_config
from triptych.models.pixels import normalize_image
from triptych.models.processing import (
    ImageAttachment,
    MediaInputs,
    MediaItem,
    MediaLayout,
    MediaProcessor,
    ProcessorOptions,
    float32_bytes,
)

_PADDING_COLOR = (127, 127, 127)
_MAX_CROPPED_IMAGES = 2
"""In a prompt with more images than this, each image gets a single crop."""


class DeepseekProcessor(MediaProcessor[ImageAttachment]):
    """Makes one item of an image: the global view, then the crops at the resolution that loses least."""

    placeholder_token = "<image>"
    embed_token = "<image>"
    override_names = ()

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = vision_config(checkpoint)
        self._crop_size = int(config["image_size"])
        patches_per_side = self._crop_size // int(config["patch_size"])
        self._tokens_per_side = math.ceil(patches_per_side / MERGE_SIZE)
        resolutions = checkpoint.config.get("candidate_resolutions") or [(self._crop_size, self._crop_size)]
        self._resolutions: list[tuple[int, int]] = [(width, height) for width, height in resolutions]
        self.settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "sizes": self._resolutions}

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        if overrides:
            name = next(iter(overrides))
            raise ValueError(f"cannot use {name[:40]}; this model takes no settings")
        # The option's name is hashed into cache keys.
        return {"is_tiled": not low_detail and num_attachments <= _MAX_CROPPED_IMAGES}

    def layout(self, image: ImageAttachment, options: ProcessorOptions) -> MediaLayout:
        width, height = self._select_resolution(image.width, image.height, options)
        num_columns = width // self._crop_size * self._tokens_per_side
        num_rows = height // self._crop_size * self._tokens_per_side
        # Each row of tokens ends with a newline embedding, and a separator comes between the two views.
        num_global_tokens = self._tokens_per_side * (self._tokens_per_side + 1)
        num_tokens = num_global_tokens + 1 + num_rows * (num_columns + 1)
        item = MediaItem(
            modality="image",
            key=image.cache_key(options),
            num_tokens=num_tokens,
            num_input_bytes=float32_bytes(3, self._crop_size + height, width),
            preprocess=lambda: self._preprocess(image.decode(), options),
        )
        return MediaLayout(text=self.embed_token * num_tokens, items=(item,))

    def _preprocess(self, image: Image, options: ProcessorOptions) -> MediaInputs:
        """Returns `pixel_values` of shape [1, 3, crop_size + height, width], with the global view on top."""
        width, height = self._select_resolution(image.width, image.height, options)
        canvas = PIL.Image.new("RGB", (width, self._crop_size + height), _PADDING_COLOR)
        _paste_centered(image, canvas, top=0, width=self._crop_size, height=self._crop_size)
        _paste_centered(image, canvas, top=self._crop_size, width=width, height=height)
        pixel_values = normalize_image(canvas, self.settings["image_mean"], self.settings["image_std"])
        return {"pixel_values": pixel_values[None]}

    def _select_resolution(self, width: int, height: int, options: ProcessorOptions) -> tuple[int, int]:
        """Returns the smallest candidate (width, height) among those that keep the most pixels."""
        if not options["is_tiled"]:
            return self._crop_size, self._crop_size

        def score(resolution: tuple[int, int]) -> tuple[int, int]:
            target_width, target_height = resolution
            scale = min(target_width / width, target_height / height)
            kept_pixels = min(int(width * scale) * int(height * scale), width * height)
            return kept_pixels, -target_width * target_height

        return max(self._resolutions, key=score)


def _paste_centered(image: Image, canvas: Image, *, top: int, width: int, height: int) -> None:
    """Resizes `image` to fit a box at the left edge of `canvas`, and pastes it in the box's center.

    ImageOps.pad does the same, but fails on an image that shrinks to less than a pixel.
    """
    scale = min(width / image.width, height / image.height)
    new_width = max(round(image.width * scale), 1)
    new_height = max(round(image.height * scale), 1)
    resized = image.resize((new_width, new_height), Resampling.BICUBIC)
    x = round((width - new_width) / 2)
    y = top + round((height - new_height) / 2)
    canvas.paste(resized, (x, y))
