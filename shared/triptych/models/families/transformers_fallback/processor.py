"""Lays out and preprocesses images with the model's processor from transformers."""

import contextlib
import functools
import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import InternalError, StartupError, invalid
from triptych.core.kv_cache_spec import cdiv
from triptych.core.limits import MAX_TOWER_INPUT_BYTES
from triptych.models.families.transformers_fallback.auto_processor import (
    blank_pixels,
    load_processor,
    without_pixels,
)
from triptych.models.families.transformers_fallback.model import Unsupported, load_config
from triptych.models.families.transformers_fallback.tower_inputs import pack_inputs, packed_bytes
from triptych.models.processing import (
    ImageAttachment,
    MediaInputs,
    MediaItem,
    MediaLayout,
    MediaProcessor,
    ProcessorOptions,
)

logger = logging.getLogger(__name__)

SAMPLE_SIZE = (300, 60)
"""The (width, height) of the image in dry runs and warm-ups. It is narrow, so it makes few crops."""
_LARGE_IMAGE_SIZES = ((4096, 4096), (4096, 3072), (3072, 2048), (4096, 1024))
"""Sizes of which one makes about the most patches that an image processor will."""
_MAX_SIDE = 8192
_MAX_ASPECT_RATIO = 200
"""Some processors pad an image to a square, or scale its short side up. These two bound what that takes."""
_LOW_DETAIL_SIDE = 512
_MAX_CACHED_SIZES = 256
_TEXT_OUTPUTS = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "mm_token_type_ids",
    "text_replacement_offsets",
)


@dataclass(frozen=True)
class Measurement:
    """What the processor makes of any image of one size."""

    text: str
    num_tokens: int
    grid_width: int
    """For M-RoPE, the number of tokens in a row. 0 if the processor gives no grid."""
    num_input_bytes: int
    num_pixels: int
    """The pixels of all its crops."""
    crop_pixels: int
    """The pixels of its largest crop, or of a patch if the processor cuts those."""


class TransformersImageProcessor(MediaProcessor[ImageAttachment]):
    """Makes one item of an image. Only the server may set `mm_processor_kwargs`, as their cost is unknown."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = load_processor(checkpoint)
        self._overrides = dict(checkpoint.processor_overrides)
        self.override_names = tuple(self._processor.image_processor.valid_kwargs.__annotations__)
        if unknown := set(self._overrides).difference(self.override_names):
            raise StartupError(
                f"--mm-processor-kwargs: this model takes {', '.join(self.override_names)}, "
                f"and not {min(unknown)}"
            )
        config = load_config(checkpoint)
        self.placeholder_token = str(self._processor.image_token)
        self.embed_token = self._processor.tokenizer.convert_ids_to_tokens(config.image_token_id)
        if not self.embed_token:
            raise Unsupported(f"its tokenizer lacks the image token {config.image_token_id}")
        self.settings = self._processor.to_dict() | {"overrides": self._overrides}

        self._sizes_only = without_pixels(self._processor)
        self.measure = functools.lru_cache(_MAX_CACHED_SIZES)(self._measure)
        expected = self._summarize(*self.process(Image.new("RGB", SAMPLE_SIZE)))
        if not expected.num_tokens:
            raise Unsupported(f"its processor does not write the image token {self.embed_token}")
        try:
            if self._measure(*SAMPLE_SIZE) != expected:
                self._sizes_only = None
        except Exception:
            logger.debug("the image processor needs pixels to count tokens", exc_info=True)
            self._sizes_only = None

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        if overrides != self._overrides:
            raise ValueError(
                "a model that runs through transformers takes only the server's --mm-processor-kwargs"
            )
        return {"max_side": _LOW_DETAIL_SIDE if low_detail else _MAX_SIDE}

    def layout(self, image: ImageAttachment, options: ProcessorOptions) -> MediaLayout:
        size = _bounded_size(image.width, image.height, options["max_side"])
        try:
            size = self._enlarged(size)
            measurement = self.measure(*size)
        except (ValueError, ArithmeticError, IndexError) as error:
            problem = f"the model's processor refuses one of {image.width} x {image.height} pixels: {error}"
            raise invalid("image", problem) from None
        num_input_bytes = measurement.num_input_bytes
        if not measurement.num_tokens or num_input_bytes > MAX_TOWER_INPUT_BYTES:
            problem = (
                f"the model's processor makes {measurement.num_tokens} tokens and {num_input_bytes} bytes"
            )
            raise invalid("image", f"{problem} of one of {image.width} x {image.height} pixels")
        item = MediaItem(
            modality="image",
            key=image.cache_key(options),
            num_tokens=measurement.num_tokens,
            num_input_bytes=num_input_bytes,
            preprocess=lambda: self._preprocess(image.decode(), size, measurement),
            grid_width=measurement.grid_width,
        )
        return MediaLayout(text=measurement.text, items=(item,))

    def largest_size(self) -> tuple[int, int]:
        """Returns the (width, height) of an image that is about the most work for the tower."""
        return max(_LARGE_IMAGE_SIZES, key=lambda size: self.measure(*size).num_input_bytes)

    def process(self, image: Image.Image) -> tuple[str, dict[str, Tensor]]:
        """Returns the text that replaces an image's placeholder, and the image's tensors."""
        return self._call(self._processor, image)

    def model_inputs(self, image: Image.Image) -> dict[str, Any]:
        """Returns all that transformers would give the model for an image between two words."""
        text = f"a {self.placeholder_token} b"
        return dict(
            self._processor(
                images=[image], text=[text], return_tensors="pt", images_kwargs=dict(self._overrides)
            )
        )

    def _enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        """Doubles an image's shorter sides while it makes under two tokens.

        Pixtral's processor rounds a sliver down to nothing, and Mistral 3's tower fails on a single token.
        """
        while min(size) < _LOW_DETAIL_SIDE:
            with contextlib.suppress(IndexError):
                if self.measure(*size).num_tokens > 1:
                    break
            width, height = (2 * side if side < 2 * min(size) else side for side in size)
            size = (width, height)
        return size

    def _preprocess(self, image: Image.Image, size: tuple[int, int], measurement: Measurement) -> MediaInputs:
        if image.size != size:
            image = image.resize(size, Image.Resampling.BICUBIC)
        text, tensors = self.process(image)
        if self._summarize(text, tensors) != measurement:
            raise InternalError(
                "the model's processor lays this image out by its content, and not by its size"
            )
        return pack_inputs(tensors)

    def _measure(self, width: int, height: int) -> Measurement:
        if self._sizes_only:
            pixels = blank_pixels(width, height)
            return self._summarize(*self._call(self._sizes_only, pixels, input_data_format="channels_first"))
        return self._summarize(*self.process(Image.new("RGB", (width, height))))

    def _call(self, processor: Any, image: Any, **options: Any) -> tuple[str, dict[str, Tensor]]:
        outputs = processor(
            images=[image],
            text=[self.placeholder_token],
            return_tensors="pt",
            return_text_replacement_offsets=True,
            images_kwargs=self._overrides | options,
        )
        if "text_replacement_offsets" not in outputs:
            raise Unsupported("its processor does not say what text stands for an image")
        [[replacement]] = outputs["text_replacement_offsets"]
        tensors = {
            name: torch.as_tensor(value)
            for name, value in outputs.items()
            if name not in _TEXT_OUTPUTS and value is not None
        }
        return replacement["replacement"], tensors

    def _summarize(self, text: str, tensors: dict[str, Tensor]) -> Measurement:
        num_tokens = text.count(self.embed_token)
        grid_width = 0
        if "image_grid_thw" in tensors and num_tokens:
            _, rows, columns = tensors["image_grid_thw"][0].tolist()
            merge_size = math.isqrt(rows * columns // num_tokens)
            if merge_size**2 * num_tokens == rows * columns and text.count(self.embed_token * num_tokens):
                grid_width = columns // merge_size
        pixels = [tensor for name, tensor in tensors.items() if name.startswith("pixel_values")]
        return Measurement(
            text=text,
            num_tokens=num_tokens,
            grid_width=grid_width,
            num_input_bytes=packed_bytes(tensors),
            num_pixels=sum(tensor.numel() for tensor in pixels) // 3,
            crop_pixels=max((math.prod(each.shape[-2:]) for each in pixels if each.dim() > 3), default=0),
        )


def _bounded_size(width: int, height: int, max_side: int) -> tuple[int, int]:
    """Scales a size down to `max_side`, and widens a sliver to the largest aspect ratio."""
    long_side = max(width, height)
    scale = min(max_side / long_side, 1)
    min_side = cdiv(min(long_side, max_side), _MAX_ASPECT_RATIO)
    return max(round(width * scale), min_side), max(round(height * scale), min_side)
