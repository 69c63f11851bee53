"""Aria's image processor, which fits an image, or each crop of it, into a square of 490 or 980 pixels."""

import numpy as np
import PIL.Image
from PIL.Image import Image
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.image_utils import ChannelDimension
from transformers.models.aria.image_processing_pil_aria import AriaImageProcessorPil

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.aria import queries_by_patches
from triptych.models.processing import (
    ImageAttachment,
    MediaInputs,
    MediaItem,
    MediaLayout,
    MediaProcessor,
    ProcessorOptions,
    float32_bytes,
)

_CONFIG_FIELDS = (
    "image_mean",
    "image_std",
    "max_image_size",
    "min_image_size",
    "split_image",
    "split_resolutions",
)
_CROP_SIZES = (490, 980)
"""The sides, in pixels, of the squares that the model was trained on."""


class AriaProcessor(MediaProcessor[ImageAttachment]):
    """Makes one item of an image, with a fixed number of tokens for each crop."""

    placeholder_token = "<|img|>"
    embed_token = "<|img|>"
    override_names = ("max_image_size", "split_image")

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.image_processor_config
        fields = {name: config[name] for name in _CONFIG_FIELDS if name in config}
        self._image_processor = AriaImageProcessorPil(**fields)
        self.settings = self._image_processor.to_dict()
        patch_size = checkpoint.config["vision_config"].get("patch_size", 14)
        num_queries = queries_by_patches(checkpoint)
        self._tokens_by_crop_size = {size: num_queries[(size // patch_size) ** 2] for size in _CROP_SIZES}

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        for name, value in overrides.items():
            match name, value:
                case ("max_image_size", int(490 | 980)) | ("split_image", bool()):
                    pass
                case _:
                    allowed = "max_image_size (490 or 980) and split_image"
                    raise ValueError(f"cannot use {name[:40]}={value!r:.80}; this model takes {allowed}")
        if low_detail:
            return {"max_image_size": min(_CROP_SIZES), "split_image": False}
        defaults = {name: getattr(self._image_processor, name) for name in self.override_names}
        return {**defaults, **overrides}

    def layout(self, image: ImageAttachment, options: ProcessorOptions) -> MediaLayout:
        num_crops = self._image_processor.get_number_of_image_patches(
            image.height, image.width, dict(options)
        )
        crop_size = options["max_image_size"]
        num_tokens = num_crops * self._tokens_by_crop_size[crop_size]
        item = MediaItem(
            modality="image",
            key=image.cache_key(options),
            num_tokens=num_tokens,
            num_input_bytes=float32_bytes(num_crops, 4, crop_size, crop_size),
            preprocess=lambda: self._preprocess(image.decode(), options),
        )
        return MediaLayout(text=self.embed_token * num_tokens, items=(item,))

    def _preprocess(self, image: Image, options: ProcessorOptions) -> MediaInputs:
        """Returns `pixel_values` of shape [num_crops, 4, size, size]. The last channel is the pixel mask."""
        # transformers would copy the whole image to an array and back to resize it, holding the GIL.
        if options["split_image"]:
            image = self._fit_to_grid(image)
            options = {**options, "split_resolutions": [[image.height, image.width]]}
        else:
            image = self._fit_to_crop(image, options["max_image_size"])
        output = self._image_processor([image], **options)
        channels = [output["pixel_values"], output["pixel_mask"][:, None]]
        return {"pixel_values": np.concatenate(channels, axis=1, dtype=np.float32)}

    def _fit_to_grid(self, image: Image) -> Image:
        """Resizes an image to the grid of crops that suits it best, and centers it there on black."""
        resolution = select_best_resolution((image.height, image.width), self.settings["split_resolutions"])
        no_pixels = np.empty((0, image.height, image.width))
        height, width = get_patch_output_size(no_pixels, resolution, ChannelDimension.FIRST)
        grid_height, grid_width = resolution
        grid = PIL.Image.new("RGB", (grid_width, grid_height))
        resized = image.resize((width, height), self.settings["resample"])
        grid.paste(resized, ((grid_width - width) // 2, (grid_height - height) // 2))
        return grid

    def _fit_to_crop(self, image: Image, crop_size: int) -> Image:
        """Resizes an image's longer side to `crop_size`, and its shorter to at least `min_image_size`."""
        scale = crop_size / max(image.size)
        shorter_side = max(int(min(image.size) * scale), self.settings["min_image_size"])
        size = (crop_size, shorter_side) if image.width >= image.height else (shorter_side, crop_size)
        return image.resize(size, self.settings["resample"])
