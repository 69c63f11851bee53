"""Makes an 8-bit Pillow image of the channels that one of this package's own readers has found in a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triptych.tokenizer.media.imaging.colors import ColorConverter, row_ranges
from triptych.tokenizer.media.imaging.geometry import Geometry

Channel = NDArray[Any]
"""One channel's samples, of shape [height, width], in any numeric type."""

CORRECTION = "\0correction"
"""The key in `Image.info` that says how an image's pixels differ from those that version 0.1.0 decoded.

A PNG's text chunks can set any key that has no zero byte.
"""
NUM_COLOR_CHANNELS = {"L": 1, "P": 1, "RGB": 3, "YCbCr": 3, "LAB": 3, "CMYK": 4}

_MIN_SHARE_IN_RANGE = 0.9


class Reader(Protocol):
    """A file that Pillow would refuse or misread, of which only the header has been read."""

    geometry: Geometry
    num_sample_bytes: int
    """The size of the file's samples once they are decompressed."""

    def load(self, max_seconds: float) -> Image.Image:
        """Returns the pixels, before `geometry` is applied, with the file's color profile in their `info`."""


@dataclass
class Channels:
    """An image as a file stores it."""

    mode: str
    """The Pillow mode of the colors. In LAB, the last two channels are unsigned."""
    colors: Sequence[Channel]
    alpha: Channel | None = None
    bit_depth: int = 8
    is_inverted: bool = False
    matte: float | None = None
    """The level, 0 or 1, that the colors have been blended with already. 0 is premultiplied alpha."""
    palette: bytes = b""
    """For the mode P, the red, green and blue of each index in turn."""
    info: dict[Any, Any] = field(default_factory=dict)

    def to_image(self) -> Image.Image:
        height, width = self.colors[0].shape
        color_range = self._find_range(self.colors)
        alpha_range = self._find_range([self.alpha]) if self.alpha is not None else (0, 1)
        image = Image.new(self.mode, (width, height), None)
        alpha = Image.new("L", (width, height), None) if self.alpha is not None else None
        for top, bottom in row_ranges(width, height):
            opacity = None
            if alpha and self.alpha is not None:
                opacity = _to_levels(self.alpha[top:bottom], *alpha_range)
                alpha.paste(_to_band(opacity), (0, top))
            bands = [self._to_color_band(color[top:bottom], color_range, opacity) for color in self.colors]
            strip = bands[0] if len(bands) == 1 else Image.merge(self.mode, bands)
            image.paste(strip, (0, top))
        if self.palette:
            image.putpalette(self.palette)
        image.info.update(self.info)
        if alpha is None:
            return image
        if self.mode not in ("L", "RGB"):
            # Pillow has no mode with both these colors and alpha.
            image = ColorConverter(image).convert("white")
            image.info = {**self.info, "icc_profile": None}
        image.putalpha(alpha)
        return image

    def _to_color_band(
        self, samples: Channel, color_range: tuple[float, float], opacity: NDArray[np.float32] | None
    ) -> Image.Image:
        if self.mode == "P":
            return Image.frombytes("P", samples.shape[::-1], samples.astype(np.uint8).tobytes())
        levels = _to_levels(samples, *color_range)
        if opacity is not None and self.matte is not None:
            levels = (levels - self.matte) / np.maximum(opacity, 1e-6) + self.matte
        return _to_band(1 - levels if self.is_inverted else levels)

    def _find_range(self, channels: Sequence[Channel]) -> tuple[float, float]:
        """Returns the sample values that stand for the lowest level and the highest."""
        kind = channels[0].dtype.kind
        if kind == "u" and self.bit_depth <= 16:
            return 0, 2**self.bit_depth - 1
        height, width = channels[0].shape
        lowest = highest = 0.0
        num_in_range = 0
        for top, bottom in row_ranges(width, height):
            for channel in channels:
                values = _to_finite_floats(channel[top:bottom])
                lowest = min(lowest, float(values.min()))
                highest = max(highest, float(values.max()))
                num_in_range += int(np.count_nonzero((values >= 0) & (values <= 1)))
        share_in_range = num_in_range / (len(channels) * height * width)
        # A color photograph may have highlights above white, which viewers clip.
        if kind == "f" and share_in_range >= (_MIN_SHARE_IN_RANGE if len(channels) > 1 else 1):
            return 0, 1
        # Measurements have no agreed black and white, so viewers stretch the range that is there.
        return lowest, highest


def _to_finite_floats(samples: Channel) -> NDArray[np.float32]:
    with np.errstate(over="ignore", invalid="ignore"):
        values = samples.astype(np.float32)
    if samples.dtype.kind == "f":
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    return values


def _to_levels(samples: Channel, lowest: float, highest: float) -> NDArray[np.float32]:
    """Scales samples to levels from 0 to 1."""
    levels = _to_finite_floats(samples)
    levels -= lowest
    levels /= (highest - lowest) or 1
    return levels


def _to_band(levels: NDArray[np.floating[Any]]) -> Image.Image:
    return Image.fromarray((255 * levels.clip(0, 1)).round().astype(np.uint8))


def unpack_samples(rows: NDArray[np.uint8], bit_depth: int, num_samples: int) -> NDArray[np.uint16]:
    """Returns [rows, num_samples] from rows of bytes in which samples of up to 16 bits are packed."""
    bits = np.unpackbits(rows, axis=1, count=num_samples * bit_depth).reshape(len(rows), num_samples, -1)
    samples: NDArray[np.uint16] = bits @ (1 << np.arange(bit_depth, dtype=np.uint16))[::-1]
    return samples
