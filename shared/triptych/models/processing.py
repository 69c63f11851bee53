"""What the tokenizer needs of a media processor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image


@dataclass(frozen=True)
class ImageLayout:
    text: str
    """Stands in the prompt where the template wrote the image token."""
    rows: int
    """The image tokens in `text`, and the embeddings that the tower will give."""
    columns: int = 0
    """As in MediaSpan."""


class ImageProcessor(Protocol):
    image_token: str
    settings: Mapping[str, Any]
    """With a picture's options, all that decides its pixels."""

    def options(self, overrides: Mapping[str, Any], low_detail: bool, pictures: int) -> Mapping[str, Any]:
        """For one of so many pictures. Raises ValueError for an override not known to be safe."""

    def layout(self, width: int, height: int, options: Mapping[str, Any]) -> ImageLayout: ...

    def tiles(self, image: Image, options: Mapping[str, Any]) -> NDArray[np.float32]: ...
