"""Chooses the color behind a transparent image: white, unless what is drawn would vanish against it.

What vanishes is an outline, where the opacity changes but the color on the background does not. So white
writing gets a dark background, while a white page with black text and rounded corners stays on white.
"""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triptych.tokenizer.media.imaging.colors import ColorConverter

DEFAULT_BACKGROUND = "white"
_BACKGROUNDS = (DEFAULT_BACKGROUND, "black", "gray")
"""In order of preference. Gray is for an image that has both white and black shapes."""
_MAX_SAMPLED_PIXELS = 2**18
_MIN_OPACITY_STEP = 8
"""Smaller steps in opacity, out of 255, are rounding errors rather than outlines."""
_MIN_CONTRAST = 0.15
"""An outline shows if its step in color is at least this share of its step in opacity."""
_MAX_HIDDEN_SHARE = 0.1
_FRINGE_PIXELS = 2
"""An outline also shows if there is contrast this near, as in a shape that was cut out of a white page."""


def choose_background(image: Image.Image) -> str:
    """Returns the name of the color to show through a loaded image's transparent parts."""
    if not image.has_transparency_data:
        return DEFAULT_BACKGROUND
    converter = ColorConverter(image)
    sample = _subsample(image)
    on_white = _to_array(converter.flatten(sample, "white"))
    on_black = _to_array(converter.flatten(sample, "black"))
    transparency = (on_white - on_black)[:1]
    outlines = _edge_strength(transparency)
    outlines[outlines < _MIN_OPACITY_STEP] = 0
    if not outlines.any():
        return DEFAULT_BACKGROUND

    hidden_shares = {}
    for background in _BACKGROUNDS:
        edges = _edge_strength(_to_array(converter.flatten(sample, background)))
        hidden = int(outlines[_dilate(edges) < _MIN_CONTRAST * outlines].sum())
        hidden_shares[background] = hidden / (hidden + int(edges.sum()))
        if hidden_shares[background] <= _MAX_HIDDEN_SHARE:
            return background
    return min(hidden_shares, key=hidden_shares.__getitem__)


def _subsample(image: Image.Image) -> Image.Image:
    """Returns evenly spaced pixels of an image, in its own mode."""
    step = math.ceil(math.sqrt(image.width * image.height / _MAX_SAMPLED_PIXELS))
    size = (math.ceil(image.width / step), math.ceil(image.height / step))
    return image.resize(size, Image.Resampling.NEAREST)


def _to_array(image: Image.Image) -> NDArray[np.int16]:
    """Returns an RGB image as [3, height, width]."""
    return np.asarray(image).transpose(2, 0, 1).astype(np.int16, order="C")


def _edge_strength(channels: NDArray[np.int16]) -> NDArray[np.int16]:
    """Returns [height, width]: each pixel's largest step, in any channel, from the one above or before."""
    down = np.diff(channels, axis=1, prepend=channels[:, :1])
    across = np.diff(channels, axis=2, prepend=channels[:, :, :1])
    strength: NDArray[np.int16] = np.maximum(np.abs(down), np.abs(across)).max(axis=0)
    return strength


def _dilate(values: NDArray[np.int16]) -> NDArray[np.int16]:
    """Returns the largest value within `_FRINGE_PIXELS` of each pixel."""
    height, width = values.shape
    offsets = range(2 * _FRINGE_PIXELS + 1)
    padded = np.pad(values, _FRINGE_PIXELS)
    over_rows = np.max([padded[offset : offset + height] for offset in offsets], axis=0)
    largest: NDArray[np.int16] = np.max([over_rows[:, offset : offset + width] for offset in offsets], axis=0)
    return largest
