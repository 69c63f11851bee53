"""How a file's stored pixels are stretched and turned for display."""

import contextlib
from dataclasses import dataclass

from PIL import Image
from PIL.ExifTags import Base

ORIENTATIONS_THAT_SWAP_AXES = (5, 6, 7, 8)
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Geometry:
    """An image is resized to `stretched_size`, (width, height), and then turned by its EXIF `orientation`."""

    stretched_size: tuple[int, int]
    orientation: int = 1

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) that a viewer shows."""
        width, height = self.stretched_size
        return (height, width) if self.orientation in ORIENTATIONS_THAT_SWAP_AXES else (width, height)


def read_orientation(image: Image.Image) -> int:
    """Returns an image's EXIF orientation, or 1 if it has none that can be read."""
    # ImageOps.exif_transpose rewrites the EXIF, and so fails on damage in other tags.
    with contextlib.suppress(Exception):
        orientation = image.getexif()[Base.Orientation]
        if orientation in TRANSPOSE_BY_ORIENTATION:
            return int(orientation)
    return 1


def square_pixel_size(size: tuple[int, int], dpi: tuple[float, float], max_pixels: int) -> tuple[int, int]:
    """Returns the size at which a TIFF's pixels are square. A fax may have twice the resolution across."""
    width, height = size
    x_dpi, y_dpi = map(float, dpi)
    if not (x_dpi > 0 and y_dpi > 0):
        return size
    stretch = max(x_dpi / y_dpi, y_dpi / x_dpi)
    if not 1.25 < stretch <= 4.5 or width * height * stretch > max_pixels:
        return size
    return round(width * max(y_dpi / x_dpi, 1)), round(height * max(x_dpi / y_dpi, 1))
