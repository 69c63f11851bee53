"""A picture as a tower takes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image


def normalised(image: Image, settings: Mapping[str, Any]) -> NDArray[np.float32]:
    """[3, height, width]"""
    mean, spread = (
        np.array(settings[name], np.float32)[:, None, None] for name in ("image_mean", "image_std")
    )
    values = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
    values /= 255
    values -= mean
    values /= spread
    return values
