"""GLM-OCR's image processor, which differs from Qwen2-VL's in its token and in how it counts pixels."""

from transformers.models.glm46v.image_processing_pil_glm46v import smart_resize

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.glm_ocr import IMAGE_TOKEN, image_sizing
from triptych.models.families.qwen_vl.processor import QwenProcessor
from triptych.models.families.qwen_vl.sizing import ImageSizing
from triptych.models.processing import ProcessorOptions


class GlmOcrProcessor(QwenProcessor):
    """The image processor of GLM-OCR."""

    placeholder_token = IMAGE_TOKEN
    embed_token = IMAGE_TOKEN

    def _smart_resize(self, height: int, width: int, options: ProcessorOptions) -> tuple[int, int]:
        num_frames = self.sizing.num_frames
        size: tuple[int, int] = smart_resize(
            num_frames, height, width, temporal_factor=num_frames, factor=self.sizing.token_size, **options
        )
        return size

    def _read_sizing(self, checkpoint: Checkpoint) -> ImageSizing:
        return image_sizing(checkpoint)
