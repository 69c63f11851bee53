"""Idefics3's image processor, which splits an image into square crops and labels each in the prompt."""

import math
from typing import Any

import numpy as np
from PIL.Image import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.idefics3 import MAX_LONGEST_EDGE
from triptych.models.processing import (
    ImageAttachment,
    MediaInputs,
    MediaItem,
    MediaLayout,
    MediaProcessor,
    ProcessorOptions,
    float32_bytes,
)

_FAKE_IMAGE_TOKEN = "<fake_token_around_image>"
_GLOBAL_IMAGE_TOKEN = "<global-img>"


class Idefics3Processor(MediaProcessor[ImageAttachment]):
    """Makes one item of an image: its crops in reading order, then the whole image as one more crop."""

    placeholder_token = "<image>"
    embed_token = "<image>"
    override_names = ("size", "do_image_splitting")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._image_processor: Any = Idefics3ImageProcessorPil.from_pretrained(
            checkpoint.folder, local_files_only=True
        )
        self.settings = self._image_processor.to_dict()
        self._crop_size = self.settings["max_image_size"]["longest_edge"]
        self._tokens_per_crop = checkpoint.read_json("processor_config.json").get("image_seq_len", 169)

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        _check_overrides(overrides)
        if low_detail:
            return {"size": {"longest_edge": self._crop_size}, "do_image_splitting": True}
        return {name: overrides.get(name, self.settings[name]) for name in self.override_names}

    def layout(self, image: ImageAttachment, options: ProcessorOptions) -> MediaLayout:
        num_rows, num_columns = self._crop_grid(image.width, image.height, options)
        crop_text = self.embed_token * self._tokens_per_crop
        text = ""
        num_crops = 1
        if num_rows * num_columns > 1:
            for row in range(1, num_rows + 1):
                for column in range(1, num_columns + 1):
                    text += f"{_FAKE_IMAGE_TOKEN}<row_{row}_col_{column}>{crop_text}"
                text += "\n"
            text += "\n"
            num_crops += num_rows * num_columns
        text += f"{_FAKE_IMAGE_TOKEN}{_GLOBAL_IMAGE_TOKEN}{crop_text}{_FAKE_IMAGE_TOKEN}"
        item = MediaItem(
            modality="image",
            key=image.cache_key(options),
            num_tokens=num_crops * self._tokens_per_crop,
            num_input_bytes=float32_bytes(num_crops, 3, self._crop_size, self._crop_size),
            preprocess=lambda: self._preprocess(image.decode(), options),
        )
        return MediaLayout(text=text, items=(item,))

    def _preprocess(self, image: Image, options: ProcessorOptions) -> MediaInputs:
        """Returns `pixel_values` of shape [num_crops, 3, crop_size, crop_size]."""
        if self.settings["do_resize"]:
            # transformers would first copy the whole image to an array and back, holding the GIL.
            image = image.resize(_resized_size(image.width, image.height, options), self.settings["resample"])
        output = self._image_processor([image], do_resize=False, do_pad=False, **options)
        return {"pixel_values": np.stack(output["pixel_values"][0], dtype=np.float32)}

    def _crop_grid(self, width: int, height: int, options: ProcessorOptions) -> tuple[int, int]:
        """Returns the (rows, columns) of crops that the image processor makes of an image of this size."""
        if not options["do_image_splitting"]:
            return 1, 1
        if self.settings["do_resize"]:
            width, height = _resized_size(width, height, options)
        aspect_ratio = width / height
        if width >= height:
            num_columns = math.ceil(width / self._crop_size)
            new_height = int(num_columns * self._crop_size / aspect_ratio)
            num_rows = max(math.ceil(new_height / self._crop_size), 1)
        else:
            num_rows = math.ceil(height / self._crop_size)
            new_width = int(num_rows * self._crop_size * aspect_ratio)
            num_columns = max(math.ceil(new_width / self._crop_size), 1)
        return num_rows, num_columns


def _resized_size(width: int, height: int, options: ProcessorOptions) -> tuple[int, int]:
    """Returns the (width, height) that an image is scaled to before it is split."""
    no_pixels = np.empty((0, height, width))
    height, width = get_resize_output_image_size(no_pixels, options["size"]["longest_edge"])
    return width, height


def _check_overrides(overrides: ProcessorOptions) -> None:
    """Raises ValueError for an override that is unknown or out of range."""
    for name, value in overrides.items():
        match name, value:
            case "do_image_splitting", bool():
                pass
            case "size", {"longest_edge": int(edge)} if 1 < edge <= MAX_LONGEST_EDGE and len(value) == 1:
                pass
            case _:
                raise ValueError(
                    f"cannot use {name[:40]}={value!r:.80}; this model takes "
                    f'{{"size": {{"longest_edge": 2 to {MAX_LONGEST_EDGE}}}}} and '
                    '{"do_image_splitting": true or false}'
                )
