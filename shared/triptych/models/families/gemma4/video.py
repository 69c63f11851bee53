"""Gemma 4's video processor, which writes each frame as a small image after its time."""

from dataclasses import replace

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.gemma4.processor import Gemma4ImageProcessor
from triptych.models.families.gemma4.vision_config import (
    END_OF_IMAGE,
    START_OF_IMAGE,
    TOKEN_BUDGETS,
    VIDEO_TOKEN,
)
from triptych.models.processing import MediaLayout, ProcessorOptions
from triptych.models.video import VideoAttachment, VideoProcessor, minutes_and_seconds


class Gemma4VideoProcessor(VideoProcessor):
    """Makes an item of each frame, with at most `max_soft_tokens` tokens."""

    placeholder_token = VIDEO_TOKEN
    embed_token = VIDEO_TOKEN
    override_names = Gemma4ImageProcessor.override_names

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._images = Gemma4ImageProcessor(checkpoint)
        self.settings = self._images.settings
        saved_budget = checkpoint.video_processor_config.get("max_soft_tokens")
        self._defaults = {"max_soft_tokens": saved_budget or min(TOKEN_BUDGETS)}

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        overrides = {**self._defaults, **overrides}
        return self._images.resolve_options(overrides, low_detail=low_detail, num_attachments=num_attachments)

    def layout(self, video: VideoAttachment, options: ProcessorOptions) -> MediaLayout:
        texts = []
        items = []
        for frame, time in zip(video.frames, video.times, strict=True):
            [item] = self._images.layout(frame, options).items
            tokens = VIDEO_TOKEN * item.num_tokens
            texts.append(f"{minutes_and_seconds(time)} {START_OF_IMAGE}{tokens}{END_OF_IMAGE}")
            items.append(replace(item, modality="video"))
        return MediaLayout(" ".join(texts), tuple(items))
