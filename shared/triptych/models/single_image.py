"""The base of the image processors of CLIP and SigLIP, whose towers make one embedding of an image."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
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


class SingleImageProcessor(MediaProcessor[ImageAttachment]):
    """Resizes and normalizes an image as one item. There is no prompt, and so no placeholder."""

    placeholder_token = ""
    embed_token = ""
    override_names = ()

    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, Any]) -> None:
        """`defaults` are transformers' settings where the processor's config has none."""
        config = checkpoint.image_processor_config
        self.settings = {**defaults, **{name: value for name, value in config.items() if value is not None}}
        for name in ("do_resize", "do_center_crop", "do_rescale", "do_normalize"):
            if not self.settings.get(name, True):
                raise StartupError(f"the image processor's config turns {name} off, which is not supported")

    @abstractmethod
    def output_size(self, width: int, height: int) -> tuple[int, int]:
        """Returns the width and height of the tower's input for an image of this size."""

    def resize(self, image: Image) -> Image:
        return image.resize(self.output_size(*image.size), self.settings["resample"])

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        if overrides:
            raise ValueError("this model's image processor takes no settings")
        return {}

    def layout(self, image: ImageAttachment, options: ProcessorOptions) -> MediaLayout:
        def preprocess() -> MediaInputs:
            resized = self.resize(image.decode())
            pixels = normalize_image(resized, self.settings["image_mean"], self.settings["image_std"])
            return {"pixel_values": pixels[None]}

        item = MediaItem(
            modality="image",
            key=image.cache_key(options),
            num_tokens=1,
            num_input_bytes=float32_bytes(3, *self.output_size(image.width, image.height)),
            preprocess=preprocess,
        )
        return MediaLayout("", (item,))
