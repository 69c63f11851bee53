"""Gemma 4's image processor, which resizes an image up or down until it fills a budget of tokens."""

from PIL.Image import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.gemma4.text_config import text_config
from triptych.models.families.gemma4.vision_config import (
    END_OF_IMAGE,
    IMAGE_TOKEN,
    START_OF_IMAGE,
    TOKEN_BUDGETS,
    check_token_budget,
    processor_settings,
    vision_config,
)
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


class Gemma4ImageProcessor(MediaProcessor[ImageAttachment]):
    """Makes one item of an image, with the image's aspect ratio and at most `max_soft_tokens` tokens."""

    placeholder_token = IMAGE_TOKEN
    embed_token = IMAGE_TOKEN
    override_names = ("max_soft_tokens",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = vision_config(checkpoint)
        self.settings = processor_settings(checkpoint)
        self._patch_size = int(config["patch_size"])
        self._pool_size = int(config["pooling_kernel_size"])
        self._is_bidirectional = bool(text_config(checkpoint).get("use_bidirectional_attention"))

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        for name in overrides:
            if name not in self.override_names:
                raise ValueError(f"cannot use {name[:40]}; this model takes max_soft_tokens")
        budget = check_token_budget(overrides.get("max_soft_tokens", self.settings["max_soft_tokens"]))
        return {"max_soft_tokens": min(TOKEN_BUDGETS) if low_detail else budget}

    def layout(self, image: ImageAttachment, options: ProcessorOptions) -> MediaLayout:
        max_patches = options["max_soft_tokens"] * self._pool_size**2
        height, width = get_aspect_ratio_preserving_size(
            image.height, image.width, self._patch_size, max_patches, self._pool_size
        )
        item = MediaItem(
            modality="image",
            key=image.cache_key(options),
            num_tokens=height * width // (self._patch_size * self._pool_size) ** 2,
            num_input_bytes=float32_bytes(3, height, width),
            preprocess=lambda: self._preprocess(image.decode(), width, height),
            is_bidirectional=self._is_bidirectional,
        )
        return MediaLayout(f"{START_OF_IMAGE}{IMAGE_TOKEN * item.num_tokens}{END_OF_IMAGE}", (item,))

    def _preprocess(self, image: Image, width: int, height: int) -> MediaInputs:
        """Returns `pixel_values` of shape [1, 3, height, width]. The tower splits them into patches."""
        settings = self.settings
        resized = image.resize((width, height), settings["resample"])
        mean = settings["image_mean"] if settings["do_normalize"] else (0, 0, 0)
        std = settings["image_std"] if settings["do_normalize"] else (1, 1, 1)
        return {"pixel_values": normalize_image(resized, mean, std)[None]}
