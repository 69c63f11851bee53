"""The contract between the tokenizer service and the families, for video.

A family that has tokens for video has a `VideoProcessor`. Any other that takes images is shown each frame as
an image, after the text that its `FrameCaptions` give.
"""

from collections.abc import Sequence
from typing import Protocol

from triptych.models.processing import ImageAttachment, MediaProcessor, ProcessorOptions

DEFAULT_FPS = 2.0


class VideoAttachment(Protocol):
    """The frames that have been sampled from a video, which all have one size."""

    @property
    def frames(self) -> Sequence[ImageAttachment]: ...

    @property
    def times(self) -> Sequence[float]:
        """Each frame's time in seconds."""

    @property
    def duration(self) -> float:
        """The whole video's length in seconds."""

    @property
    def max_tokens(self) -> int:
        """The video's budget, which a processor should meet if it can make frames smaller."""


VideoProcessor = MediaProcessor[VideoAttachment]
"""Makes an item of each frame, or of each group of frames that its tower takes together."""


class FrameCaptions:
    """The text around frames that are shown as images. A family trained on other text replaces it."""

    fps = DEFAULT_FPS
    """The rate at which a short video is sampled."""
    image_overrides: ProcessorOptions | None = None
    """The `mm_processor_kwargs` of a frame. None stands for the image processor's smallest encoding."""
    ending = "\n"

    def introduction(self, video: VideoAttachment) -> str:
        return f"Frames of a video of {video.duration:.1f} seconds:"

    def caption(self, time: float) -> str:
        return f"\nAt {time:.1f} seconds: "


def minutes_and_seconds(time: float) -> str:
    return f"{int(time // 60):02}:{int(time % 60):02}"
