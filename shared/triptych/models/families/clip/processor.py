"""CLIP's image processor, which scales an image's shorter edge and keeps a square from its center."""

from PIL.Image import Image, Resampling

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.families.clip import vision_config
from triptych.models.pixels import CLIP_MEAN, CLIP_STD
from triptych.models.single_image import SingleImageProcessor

_DEFAULTS = {
    "image_mean": CLIP_MEAN,
    "image_std": CLIP_STD,
    "resample": int(Resampling.BICUBIC),
    "size": 224,
}


class ClipProcessor(SingleImageProcessor):
    """Crops to the size of the tower's input."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, _DEFAULTS)
        self._crop_size = int(vision_config(checkpoint)["image_size"])
        size = self.settings["size"]
        self._shortest_edge: int = size if isinstance(size, int) else size.get("shortest_edge") or 0
        if self._shortest_edge < self._crop_size:
            raise StartupError(f"the image processor's size needs a shortest_edge from {self._crop_size} up")

    def output_size(self, width: int, height: int) -> tuple[int, int]:
        return self._crop_size, self._crop_size

    def resize(self, image: Image) -> Image:
        # Only the crop is scaled, since the whole of a very long image would not fit the memory.
        left, right = self._crop_range(image.width, min(image.size))
        top, bottom = self._crop_range(image.height, min(image.size))
        size = self.output_size(*image.size)
        return image.resize(size, self.settings["resample"], box=(left, top, right, bottom))

    def _crop_range(self, length: int, shorter_length: int) -> tuple[float, float]:
        """Returns where the crop starts and ends along an edge of the original image."""
        scaled_length = int(self._shortest_edge * length / shorter_length)
        start = (scaled_length - self._crop_size) // 2
        return start * length / scaled_length, (start + self._crop_size) * length / scaled_length
