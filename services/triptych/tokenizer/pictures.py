"""A request's picture as media for the encoder and as text for the prompt."""

from triptych.core.errors import invalid
from triptych.models.family import ImageLayout, ImagePreprocessor
from triptych.tokenizer.images import read_image
from triptych.tokenizer.job import Media, MediaKeys
from triptych.v1.content_pb2 import IMAGE_DETAIL_LOW, Image, ImageDetail


class Pictures:
    def __init__(self, preprocessor: ImagePreprocessor, revision: str, dtype: str, token_id: int) -> None:
        self.token, self.token_id = preprocessor.image_token, token_id
        self._preprocessor = preprocessor
        self._keys = {low: MediaKeys(revision, dtype, preprocessor.settings(low)) for low in (False, True)}

    def prepare(self, image: Image, param: str) -> tuple[Media, ImageLayout]:
        if image.detail not in ImageDetail.values():
            raise invalid(param, f"the detail {image.detail} is unknown")
        data, low = image.data, image.detail == IMAGE_DETAIL_LOW
        # Decoded now to refuse a damaged file, and again on a miss: pixels are too large to keep in a queue.
        layout = self._preprocessor.layout(*read_image(data, param).size, low)
        media = Media(
            self._keys[low].key(data), lambda: self._preprocessor.tiles(read_image(data, param), low)
        )
        return media, layout
