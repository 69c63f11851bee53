"""Turns a decoded frame into the pixels that a player shows: square, upright, 8-bit and not HDR."""

import math
import struct
from typing import Any

from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation, VideoReformatter
from PIL import Image, ImageOps

from triptych.core.limits import MAX_FRAME_PIXELS
from triptych.tokenizer.media.imaging.geometry import TRANSPOSE_BY_ORIENTATION, Geometry

_ORIENTATION_BY_MATRIX = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""The EXIF orientation for the upper left corner of a display matrix."""
_MAX_PIXEL_ASPECT_RATIO = 8
_UNSPECIFIED_COLORSPACE = 2
_MIN_HD_SIDE = 720
_INTERPOLATION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def read_geometry(frame: Any, stream: Any) -> Geometry:
    """Returns how a track is shown, within MAX_FRAME_PIXELS, given its first frame."""
    pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
    if not 1 / _MAX_PIXEL_ASPECT_RATIO <= pixel_aspect_ratio <= _MAX_PIXEL_ASPECT_RATIO:
        pixel_aspect_ratio = 1
    width = frame.width * pixel_aspect_ratio
    scale = min(math.sqrt(MAX_FRAME_PIXELS / (width * frame.height)), 1)
    size = (max(round(width * scale), 1), max(round(frame.height * scale), 1))
    return Geometry(size, _read_orientation(frame))


def _read_orientation(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    largest = max(abs(a), abs(b), abs(c), abs(d), 1)
    corner: Any = tuple(round(value / largest) for value in (a, b, c, d))
    return _ORIENTATION_BY_MATRIX.get(corner, 1)


class FrameConverter:
    """Converts the frames of one track. One whose shape differs from the first's is padded with black."""

    def __init__(self, geometry: Geometry, first_size: tuple[int, int]) -> None:
        self._geometry = geometry
        self._first_size = first_size
        self._reformatter = VideoReformatter()

    def convert(self, frame: Any) -> Image.Image:
        full_width, full_height = self._geometry.stretched_size
        width_ratio = frame.width / self._first_size[0]
        height_ratio = frame.height / self._first_size[1]
        largest_ratio = max(width_ratio, height_ratio)
        converted = self._reformatter.reformat(
            frame,
            width=max(round(full_width * width_ratio / largest_ratio), 1),
            height=max(round(full_height * height_ratio / largest_ratio), 1),
            format="rgb24",
            interpolation=_INTERPOLATION,
            threads=1,
            **_color_options(frame),
        )
        image: Image.Image = converted.to_image()  # type: ignore[no-untyped-call]
        if image.size != (full_width, full_height):
            image = ImageOps.pad(image, (full_width, full_height))
        if self._geometry.orientation in TRANSPOSE_BY_ORIENTATION:
            image = image.transpose(TRANSPOSE_BY_ORIENTATION[self._geometry.orientation])
        return image


def _color_options(frame: Any) -> dict[str, Any]:
    if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
        return {"dst_color_trc": ColorTrc.IEC61966_2_1, "dst_color_primaries": ColorPrimaries.BT709}
    is_hd = min(frame.width, frame.height) >= _MIN_HD_SIDE
    if frame.colorspace == _UNSPECIFIED_COLORSPACE and is_hd and not frame.format.is_rgb:
        # Players assume this of an HD video that does not say.
        return {"src_colorspace": Colorspace.ITU709}
    return {}
