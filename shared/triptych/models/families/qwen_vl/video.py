"""Qwen-VL's video processor. Its tower takes frames in pairs, and M-RoPE gives each pair its time."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen_vl import vision_config
from triptych.models.families.qwen_vl.processor import QwenProcessor, flatten_size
from triptych.models.processing import (
    ImageAttachment,
    MediaInputs,
    MediaItem,
    MediaLayout,
    ProcessorOptions,
    float32_bytes,
)
from triptych.models.video import VideoAttachment, VideoProcessor

_MIN_BUDGET_TOKENS = 64
_MAX_DEFAULT_TOKENS = 768
"""The tokens of a pair of frames, to which the authors' own utilities limit it."""
_DEFAULT_TOKENS_PER_SECOND = 4


class QwenVideoProcessor(VideoProcessor):
    """Makes an item of each pair of frames. `min_pixels` and `max_pixels` are those of one frame."""

    placeholder_token = "<|video_pad|>"
    embed_token = "<|video_pad|>"
    override_names = QwenProcessor.override_names
    _image_processor_class = QwenProcessor

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._images = self._image_processor_class(checkpoint)
        self.settings = self._images.settings
        self._saved_limits = flatten_size(checkpoint.video_processor_config)
        config = vision_config(checkpoint) if checkpoint.config["model_type"] == "qwen2_5_vl" else None
        self._tokens_per_second = config and config.get("tokens_per_second", _DEFAULT_TOKENS_PER_SECOND)
        self._frames_per_item = int(checkpoint.config["vision_config"].get("temporal_patch_size", 2))

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        """Returns only the limits that are given. The others depend on the number of frames."""
        self._images.resolve_options(overrides, low_detail=low_detail, num_attachments=num_attachments)
        return flatten_size(overrides)

    def layout(self, video: VideoAttachment, options: ProcessorOptions) -> MediaLayout:
        items = self._items(video, options)
        # Qwen2-VL counts pairs, and Qwen2.5-VL time. The arithmetic is float32's, as in transformers.
        interval = np.float32(1)
        if self._tokens_per_second:
            seconds_per_item = self._frames_per_item * video.duration / len(video.frames)
            interval = np.float32(self._tokens_per_second) * np.float32(seconds_per_item)
        for index in range(1, len(items)):
            items[index] = replace(items[index], grid_time=int(np.float32(index) * interval))
        return MediaLayout(self.embed_token * sum(item.num_tokens for item in items), tuple(items))

    def _groups(self, num_frames: int) -> list[list[int]]:
        """Returns the indices of each item's frames. The last frame is repeated to fill the last item."""
        size = self._frames_per_item
        starts = range(0, num_frames, size)
        return [[min(start + offset, num_frames - 1) for offset in range(size)] for start in starts]

    def _default_limits(self, num_frames: int) -> ProcessorOptions:
        """Returns the checkpoint's `min_pixels` and `max_pixels` for each of so many frames."""
        saved = {name: self._saved_limits.get(name) for name in ("min_pixels", "max_pixels")}
        return self._images.default_limits | {name: area for name, area in saved.items() if area}

    def _items(self, video: VideoAttachment, options: ProcessorOptions) -> list[MediaItem]:
        groups = self._groups(len(video.frames))
        sizing = self._images.sizing
        defaults = self._default_limits(len(groups) * self._frames_per_item)
        budget = min(max(video.max_tokens // len(groups), _MIN_BUDGET_TOKENS), _MAX_DEFAULT_TOKENS)
        max_pixels = min(defaults["max_pixels"], budget * sizing.pixels_per_token)
        # A limit that is meant for pictures is often far above what many frames can afford.
        max_pixels = max(min(max_pixels, options.get("max_pixels", max_pixels)), options.get("min_pixels", 0))
        limits = {
            "min_pixels": min(options.get("min_pixels", defaults["min_pixels"]), max_pixels),
            "max_pixels": max_pixels,
        }
        width, height = self._images.target_size(video.frames[0].width, video.frames[0].height, limits)
        items = []
        for group in groups:
            frames = [video.frames[index] for index in group]
            keys = "".join(frame.cache_key({"size": (width, height)}) for frame in frames)
            item = MediaItem(
                modality="video",
                key=hashlib.sha256(keys.encode()).hexdigest(),
                num_tokens=width * height // sizing.token_size**2,
                num_input_bytes=float32_bytes(3 * len(frames), height, width),
                preprocess=functools.partial(self._preprocess, frames, limits),
                grid_width=width // sizing.token_size,
            )
            items.append(item)
        return items

    def _preprocess(self, frames: Sequence[ImageAttachment], limits: ProcessorOptions) -> MediaInputs:
        """Returns `pixel_values` of [1, 3 * num_frames, height, width], with a color's frames adjacent."""
        pixel_values = [self._images.preprocess(frame.decode(), limits)["pixel_values"] for frame in frames]
        stacked = np.stack(pixel_values, axis=2)
        return {"pixel_values": stacked.reshape(1, -1, *stacked.shape[-2:])}
