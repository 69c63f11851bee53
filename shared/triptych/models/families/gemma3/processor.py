"""Gemma 3's image processor, which resizes an image to a square and may add crops by "pan and scan"."""

import functools
from typing import Any

import numpy as np
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.gemma3 import END_OF_IMAGE, IMAGE_SOFT_TOKEN, START_OF_IMAGE, tokens_per_image
from triptych.models.processing import (
    ImageAttachment,
    MediaInputs,
    MediaItem,
    MediaLayout,
    MediaProcessor,
    ProcessorOptions,
    float32_bytes,
)

# transformers' defaults. The published processor configs have null for these.
_PAN_AND_SCAN_DEFAULTS = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3Processor(MediaProcessor[ImageAttachment]):
    """Makes an item of the whole image and, with `do_pan_and_scan`, one of each crop of a long image."""

    placeholder_token = START_OF_IMAGE
    embed_token = IMAGE_SOFT_TOKEN
    override_names = ("do_pan_and_scan",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._image_processor: Any = Gemma3ImageProcessorPil.from_pretrained(
            checkpoint.folder, local_files_only=True
        )
        self.settings = self._image_processor.to_dict()
        self._pan_and_scan_settings = {
            name: self.settings.get(name) or default for name, default in _PAN_AND_SCAN_DEFAULTS.items()
        }
        self._num_tokens = tokens_per_image(checkpoint)

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        for name, value in overrides.items():
            if name not in self.override_names or not isinstance(value, bool):
                takes = '{"do_pan_and_scan": true or false}'
                raise ValueError(f"cannot use {name[:40]}={value!r:.80}; this model takes {takes}")
        do_pan_and_scan = overrides.get("do_pan_and_scan", self.settings.get("do_pan_and_scan"))
        return {"do_pan_and_scan": bool(do_pan_and_scan) and not low_detail}

    def layout(self, image: ImageAttachment, options: ProcessorOptions) -> MediaLayout:
        num_crops = 0
        if options["do_pan_and_scan"]:
            num_crops = len(self._crop_boxes(image.width, image.height))

        item_text = f"\n\n{START_OF_IMAGE}{IMAGE_SOFT_TOKEN * self._num_tokens}{END_OF_IMAGE}\n\n"
        text = item_text
        if num_crops:
            # The model was trained with these words.
            text = f"Here is the original image {item_text} and here are some crops to help you see better "
            text += " ".join([item_text] * num_crops)

        # No option changes an item's pixels, so the whole image has one key with crops and without.
        key = image.cache_key({})
        size = self.settings["size"]
        items = tuple(
            MediaItem(
                modality="image",
                key=f"{key}-{index}",
                num_tokens=self._num_tokens,
                num_input_bytes=float32_bytes(3, size["height"], size["width"]),
                preprocess=functools.partial(self._preprocess, image, index),
                is_bidirectional=True,
            )
            for index in range(1 + num_crops)
        )
        return MediaLayout(text, items)

    def _crop_boxes(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        """Returns each crop's (left, top, right, bottom). A small or nearly square image has none."""
        no_pixels = np.empty((0, height, width))
        boxes = []
        left = top = 0
        # The crops lie side by side along the longer edge.
        for crop in self._image_processor.pan_and_scan(no_pixels, **self._pan_and_scan_settings):
            _, crop_height, crop_width = crop.shape
            boxes.append((left, top, left + crop_width, top + crop_height))
            if width >= height:
                left += crop_width
            else:
                top += crop_height
        return boxes

    def _preprocess(self, attachment: ImageAttachment, index: int) -> MediaInputs:
        """Returns [1, 3, size, size] `pixel_values` of the whole image for index 0, and else of a crop."""
        image = attachment.decode()
        if index:
            image = image.crop(self._crop_boxes(image.width, image.height)[index - 1])
        # transformers would first copy the whole image to an array and back, holding the GIL.
        size = self.settings["size"]
        image = image.resize((size["width"], size["height"]), self.settings["resample"])
        output = self._image_processor([image], do_pan_and_scan=False)
        return {"pixel_values": np.stack(output["pixel_values"], dtype=np.float32)}
