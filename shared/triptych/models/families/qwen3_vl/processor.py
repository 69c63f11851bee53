"""Qwen3-VL's image processor, which is Qwen2-VL's with larger patches."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.qwen3_vl.vision import vision_config
from triptych.models.families.qwen_vl.processor import QwenProcessor
from triptych.models.families.qwen_vl.sizing import ImageSizing


class Qwen3Processor(QwenProcessor):
    """The image processor of Qwen3-VL and Qwen3.5."""

    def _read_sizing(self, checkpoint: Checkpoint) -> ImageSizing:
        return ImageSizing.from_config(vision_config(checkpoint))
