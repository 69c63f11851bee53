"""Pixel arithmetic that the families' image processors share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
"""The statistics of each color in CLIP's training set, by which later models normalize too."""


def normalize_image(image: Image, mean: Sequence[float], std: Sequence[float]) -> NDArray[np.float32]:
    """Scales an RGB image to 0..1 and normalizes each channel. Returns [3, height, width]."""
    values = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
    values /= 255
    values -= np.array(mean, np.float32)[:, None, None]
    values /= np.array(std, np.float32)[:, None, None]
    return values
