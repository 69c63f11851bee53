"""Qwen3-VL's video processor, which writes each pair of frames after its time in words."""

from triptych.models.families.qwen3_vl.processor import Qwen3Processor
from triptych.models.families.qwen_vl.video import QwenVideoProcessor
from triptych.models.processing import MediaLayout, ProcessorOptions
from triptych.models.video import VideoAttachment

_START = "<|vision_start|>"
_END = "<|vision_end|>"
_PUBLISHED_LIMITS = {"min_pixels": 4096, "max_pixels": 25_165_824}


class Qwen3VideoProcessor(QwenVideoProcessor):
    """The video processor of Qwen3-VL and Qwen3.5."""

    # Each pair gets its own start and end, in place of those that the template writes.
    placeholder_token = f"{_START}{QwenVideoProcessor.embed_token}{_END}"
    _image_processor_class = Qwen3Processor

    def layout(self, video: VideoAttachment, options: ProcessorOptions) -> MediaLayout:
        items = self._items(video, options)
        text = ""
        for group, item in zip(self._groups(len(video.frames)), items, strict=True):
            time = (video.times[group[0]] + video.times[group[-1]]) / 2
            text += f"<{time:.1f} seconds>{_START}{self.embed_token * item.num_tokens}{_END}"
        return MediaLayout(text, tuple(items))

    def _default_limits(self, num_frames: int) -> ProcessorOptions:
        """The checkpoint's limits are for all frames together."""
        totals = {name: self._saved_limits.get(name) or area for name, area in _PUBLISHED_LIMITS.items()}
        return {name: area / num_frames for name, area in totals.items()}
