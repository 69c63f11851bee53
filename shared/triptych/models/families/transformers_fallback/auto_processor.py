"""Loads a model's processor without torchvision, and makes a twin of it that handles only sizes."""

import copy
import importlib
import sys
from typing import Any

import numpy as np
import transformers
from transformers.image_processing_backends import PilBackend
from transformers.image_transforms import get_resize_output_image_size, get_size_with_aspect_ratio
from transformers.image_utils import ChannelDimension, get_image_size_for_max_height_width
from transformers.models.auto import image_processing_auto, processing_auto

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.transformers_fallback.model import Unsupported
from triptych.models.families.transformers_fallback.muse_glimmer import MuseGlimmerImageProcessorPil

# These modules add to the tables that they import, so the tables are taken from them.
_IMAGE_PROCESSORS = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
_PROCESSORS = processing_auto.PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]


def load_processor(checkpoint: Checkpoint) -> Any:
    """Returns the model's processor, with its tokenizer and PIL image processor but no other parts."""
    config = checkpoint.read_json("processor_config.json")
    base = _processor_class(checkpoint, config.get("processor_class"))
    checkpoint.require_tokenizer()
    parts = dict.fromkeys(base.get_attributes())
    parts["image_processor"] = _load_image_processor(checkpoint)
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(
        checkpoint.folder, local_files_only=True, trust_remote_code=False
    )
    # The check would refuse the parts that are None.
    lenient: Any = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient.from_dict(config | parts)


def _processor_class(checkpoint: Checkpoint, saved_name: str | None) -> Any:
    is_known = saved_name in _PROCESSORS.values()
    name = saved_name if is_known else _PROCESSORS.get(checkpoint.config["model_type"])
    if not name:
        raise Unsupported("transformers has no processor for its images")
    if name != "PixtralProcessor":
        return getattr(transformers, name)
    # Its module imports one function from the torchvision image processor, which the PIL one has too.
    package = "transformers.models.pixtral"
    needs_torchvision = f"{package}.image_processing_pixtral"
    stand_in = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(needs_torchvision, stand_in)
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        if sys.modules[needs_torchvision] is stand_in:
            del sys.modules[needs_torchvision]


def _load_image_processor(checkpoint: Checkpoint) -> Any:
    config = checkpoint.image_processor_config
    if not config:
        raise Unsupported("it has no preprocessor_config.json for its images")
    model_type = checkpoint.config["model_type"]
    if model_type == "muse_glimmer":
        return MuseGlimmerImageProcessorPil.from_dict(config)
    saved_name = str(config.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    known_names = {backends.get("pil") for backends in _IMAGE_PROCESSORS.values()}
    name: str | None = f"{saved_name}Pil"
    if name not in known_names:
        name = _IMAGE_PROCESSORS.get(model_type, {}).get("pil")
    if not name:
        raise Unsupported("its only image processor in transformers needs torchvision")
    return getattr(transformers, name).from_dict(config)


def without_pixels(processor: Any) -> Any:
    """Returns a twin of a processor whose outputs have the right shapes, and which resamples no pixels."""
    twin = copy.copy(processor)
    twin.image_processor = copy.copy(processor.image_processor)
    image_class = type(processor.image_processor)
    # The model's own methods come first, and reach ours where they would reach the back end's.
    twin.image_processor.__class__ = type(image_class.__name__, (image_class, _SizesOnlyBackend), {})
    return twin


def blank_pixels(width: int, height: int) -> np.ndarray:
    """Returns a [3, height, width] image that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


class _SizesOnlyBackend(PilBackend):
    """The steps of an image processor that touch every pixel, reduced to what they do to sizes."""

    def process_image(self, image: Any, *args: Any, **kwargs: Any) -> Any:
        return image

    def resize(self, image: Any, size: Any, *args: Any, **kwargs: Any) -> Any:
        old_size = image.shape[-2:]
        if size.shortest_edge and size.longest_edge:
            height, width = get_size_with_aspect_ratio(old_size, size.shortest_edge, size.longest_edge)
        elif size.shortest_edge:
            height, width = get_resize_output_image_size(
                image, size.shortest_edge, default_to_square=False, input_data_format=ChannelDimension.FIRST
            )
        elif size.max_height and size.max_width:
            height, width = get_image_size_for_max_height_width(old_size, size.max_height, size.max_width)
        else:
            height, width = size.height, size.width
        return blank_pixels(width, height)

    def rescale(self, image: Any, *args: Any, **kwargs: Any) -> Any:
        return image

    def normalize(self, image: Any, *args: Any, **kwargs: Any) -> Any:
        return image
