"""SigLIP's image processors: one stretches an image to a square, and NaFlex's keeps its aspect ratio."""

from PIL.Image import Resampling

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.siglip import max_num_patches, vision_config
from triptych.models.single_image import SingleImageProcessor

_DEFAULTS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class SiglipProcessor(SingleImageProcessor):
    """Resizes to the size of the tower's input."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, _DEFAULTS | {"resample": int(Resampling.BICUBIC)})
        self._image_size = int(vision_config(checkpoint)["image_size"])

    def output_size(self, width: int, height: int) -> tuple[int, int]:
        return self._image_size, self._image_size


class NaFlexProcessor(SingleImageProcessor):
    """Resizes to the largest grid of whole patches that is within `max_num_patches`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, _DEFAULTS | {"resample": int(Resampling.BILINEAR)})
        # Imported here because the other processor needs none of transformers.
        from transformers.models.siglip2.image_processing_pil_siglip2 import (
            get_image_size_for_max_num_patches,
        )

        self._fit = get_image_size_for_max_num_patches
        self._patch_size = int(vision_config(checkpoint)["patch_size"])
        self._max_num_patches = max_num_patches(checkpoint)

    def output_size(self, width: int, height: int) -> tuple[int, int]:
        new_height, new_width = self._fit(height, width, self._patch_size, self._max_num_patches)
        return new_width, new_height
