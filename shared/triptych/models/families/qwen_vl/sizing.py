"""The range of areas to which Qwen-VL and its relatives resize an image, and the tower size that follows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import VariableLengthTowerSpec

MAX_TOKENS = 16_384
"""The most tokens for one image, as in Qwen's published processor settings."""


@dataclass(frozen=True)
class ImageSizing:
    """How `min_pixels` and `max_pixels` translate into patches and tokens."""

    patch_size: int
    merge_size: int
    """The side of a token, in patches."""
    num_frames: int = 1
    """The copies of an image whose pixels the limits count. GLM counts an image as a video of two frames."""
    default_min_tokens: int = 4
    default_max_tokens: int = 1280
    """transformers' limits, for a checkpoint that has none."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **fields: int) -> "ImageSizing":
        """Takes the sizes from a tower's config."""
        return cls(int(config["patch_size"]), int(config["spatial_merge_size"]), **fields)

    @property
    def token_size(self) -> int:
        """The side of a token, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def pixels_per_token(self) -> int:
        """What one token counts towards `min_pixels` and `max_pixels`."""
        return self.num_frames * self.token_size**2

    def max_patches(self, checkpoint: Checkpoint) -> int:
        """The most patches in one image under the server's settings, or else the checkpoint's."""
        max_pixels = (
            _max_pixels(checkpoint.processor_overrides)
            or _max_pixels(checkpoint.image_processor_config)
            or self.default_max_tokens * self.pixels_per_token
        )
        max_pixels = min(max_pixels, MAX_TOKENS * self.pixels_per_token)
        return max_pixels // (self.num_frames * self.patch_size**2)

    def tower_spec(self, checkpoint: Checkpoint, **fields: Any) -> VariableLengthTowerSpec:
        """Describes a tower under `visual` that takes such images. `fields` are the spec's other ones."""
        return VariableLengthTowerSpec(
            weight_prefixes=("visual.",),
            max_sequence_length=self.max_patches(checkpoint),
            max_requested_length=MAX_TOKENS * self.merge_size**2,
            max_output_tokens=MAX_TOKENS,
            **fields,
        )


def _max_pixels(settings: Mapping[str, Any]) -> int:
    """The largest area that processor settings allow, under any of its names. 0 if they give none."""
    match settings:
        case {"max_pixels": int(area)} | {"size": {"max_pixels": int(area)} | {"longest_edge": int(area)}}:
            return max(area, 0)
        case _:
            return 0
