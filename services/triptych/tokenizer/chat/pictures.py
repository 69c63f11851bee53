"""A request's picture as media for the encoder and as text for the prompt."""

from collections.abc import Mapping
from typing import Any

from PIL.Image import Image as Pixels

from triptych.core.errors import StartupError, invalid
from triptych.core.json_text import read_json_object
from triptych.core.settings import Settings
from triptych.models.processing import ImageLayout, ImageProcessor
from triptych.telemetry.traces import span
from triptych.tokenizer.job import Media
from triptych.tokenizer.media.images import read_image
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.sources import file_bytes
from triptych.v1.content_pb2 import IMAGE_DETAIL_LOW, Image, ImageDetail


class Pictures:
    def __init__(
        self, preprocessor: ImageProcessor, revision: str, token_id: int, settings: Settings
    ) -> None:
        self.token, self.token_id = preprocessor.image_token, token_id
        self._preprocessor, self._settings = preprocessor, settings
        self._keys = MediaKeys(revision, settings.requested_dtype, preprocessor.settings)
        try:
            preprocessor.options(settings.mm_processor_kwargs, False, 1)
        except ValueError as error:
            raise StartupError(f"--mm-processor-kwargs: {error}") from None

    def overrides(self, asked: str) -> Mapping[str, Any]:
        """The server's settings for the image processor, under a request's."""
        overrides = {
            **self._settings.mm_processor_kwargs,
            **read_json_object(asked, "mm_processor_kwargs", self._settings.max_json_depth),
        }
        try:
            self._preprocessor.options(overrides, False, 1)
        except ValueError as error:
            raise invalid("mm_processor_kwargs", str(error)) from None
        return overrides

    def prepare(
        self, image: Image, param: str, overrides: Mapping[str, Any], pictures: int = 1
    ) -> tuple[Media, ImageLayout]:
        if image.detail not in ImageDetail.values():
            raise invalid(param, f"the detail {image.detail} is unknown")
        data, options = (
            file_bytes(image, param),
            self._preprocessor.options(overrides, image.detail == IMAGE_DETAIL_LOW, pictures),
        )

        def pixels() -> Pixels:
            with span("read image"):
                return read_image(data, param, self._settings.max_image_pixels)

        # Decoded now to refuse a damaged file, and again on a miss: pixels are too large to keep in a queue.
        layout = self._preprocessor.layout(*pixels().size, options)
        return Media(
            self._keys.key(data, options), lambda: self._preprocessor.tiles(pixels(), options)
        ), layout
