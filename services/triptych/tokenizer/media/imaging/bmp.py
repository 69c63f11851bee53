"""Reads the BMP files that Pillow refuses or misreads: unusual bit fields, and some gray palettes."""

import struct

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triptych.tokenizer.media.imaging.channels import CORRECTION, Reader
from triptych.tokenizer.media.imaging.colors import row_ranges
from triptych.tokenizer.media.imaging.files import open_image, unsupported
from triptych.tokenizer.media.imaging.geometry import Geometry

SIGNATURE = b"BM"

_FILE_HEADER_BYTES = 14
_HEADER = struct.Struct("<10xIIiiHHI12xI4x")
_INFO_HEADER_SIZES = (40, 52, 56, 108, 124)
_MIN_HEADER_WITH_ALPHA_MASK = 56
_UNCOMPRESSED = 0
_BIT_FIELDS = 3
_ALPHA_BIT_FIELDS = 6
_GRAY_MODE_BITS = {"1": 1, "L": 8}


def find_reader(data: bytes, max_seconds: float) -> Reader | None:
    """Returns a reader for a BMP file, or None if it is left to Pillow."""
    if len(data) < _HEADER.size or _HEADER.unpack_from(data)[1] not in _INFO_HEADER_SIZES:
        return None
    reader = _BmpReader(data)
    if reader.masks:
        try:
            image = open_image(data, max_seconds)
        except OSError:
            return reader
        # Pillow ignores the alpha of 16-bit pixels.
        return reader if reader.masks[3] and image.mode != "RGBA" else None
    if reader.compression == _UNCOMPRESSED and reader.bits_per_pixel in (1, 4, 8):
        # Pillow takes the depth of a gray file from the length of its palette.
        bits_read = _GRAY_MODE_BITS.get(open_image(data, max_seconds).mode, reader.bits_per_pixel)
        return reader if bits_read != reader.bits_per_pixel else None
    return None


def ignore_unused_alpha(image: Image.Image) -> None:
    """Makes a bitmap opaque if its alpha is zero throughout, as programs that ignore alpha leave it."""
    if image.mode == "RGBA" and image.getbbox(alpha_only=True) is None:
        image.putalpha(255)
        image.info[CORRECTION] = "unused alpha"


class _BmpReader(Reader):
    """An uncompressed BMP file with a palette or bit fields."""

    def __init__(self, data: bytes) -> None:
        offset, header_size, width, height, _, bits_per_pixel, compression, num_colors = _HEADER.unpack_from(
            data
        )
        if width <= 0 or height == 0:
            raise OSError("it has no pixels")
        self._data = data
        self._pixels_offset: int = offset
        self._palette_offset: int = _FILE_HEADER_BYTES + header_size
        self._num_colors: int = num_colors
        self._row_step = -1 if height > 0 else 1
        self._row_bytes: int = (width * bits_per_pixel + 31) // 32 * 4
        self.bits_per_pixel: int = bits_per_pixel
        self.compression: int = compression
        self.geometry = Geometry((width, abs(height)))
        self.num_sample_bytes = self._row_bytes * abs(height)
        self.masks: tuple[int, ...] = ()
        """The bits of red, green, blue and alpha in a pixel, if the file has bit fields."""
        if compression in (_BIT_FIELDS, _ALPHA_BIT_FIELDS) and bits_per_pixel in (16, 32):
            has_alpha_mask = compression == _ALPHA_BIT_FIELDS or header_size >= _MIN_HEADER_WITH_ALPHA_MASK
            *colors, alpha = struct.unpack_from("<4I", data, _HEADER.size)
            pixel_bits = 2**bits_per_pixel - 1
            self.masks = (*colors, alpha & pixel_bits if has_alpha_mask else 0)

    def load(self, max_seconds: float) -> Image.Image:
        pixels = memoryview(self._data)[self._pixels_offset :]
        if len(pixels) < self.num_sample_bytes:
            raise OSError("it is truncated")
        return self._load_bit_fields(pixels) if self.masks else self._load_indexed(pixels)

    def _load_indexed(self, pixels: memoryview) -> Image.Image:
        raw_mode = "P" if self.bits_per_pixel == 8 else f"P;{self.bits_per_pixel}"
        image = Image.frombytes(
            "P", self.geometry.size, pixels, "raw", raw_mode, self._row_bytes, self._row_step
        )
        num_colors = min(self._num_colors or 256, 2**self.bits_per_pixel)
        image.putpalette(self._data[self._palette_offset : self._palette_offset + 4 * num_colors], "BGRX")
        image.info[CORRECTION] = "BMP palette"
        return image

    def _load_bit_fields(self, pixels: memoryview) -> Image.Image:
        if not any(self.masks[:3]):
            raise unsupported("a BMP whose bit fields have no colors")
        width, height = self.geometry.size
        words = np.frombuffer(pixels[: self.num_sample_bytes], f"<u{self.bits_per_pixel // 8}")
        words = words.reshape(height, -1)[:: self._row_step, :width]
        image = Image.new("RGBA", (width, height), None)
        alpha_levels: set[int] = set()
        for top, bottom in row_ranges(width, height):
            bands = [_extract_field(words[top:bottom], mask) for mask in self.masks]
            alpha_levels |= {int(bands[3].min()), int(bands[3].max())}
            image.paste(Image.fromarray(np.dstack(bands)), (0, top))
        if alpha_levels in ({0}, {255}):
            image.putalpha(255)
        else:
            image.info[CORRECTION] = "BMP alpha"
        return image


def _extract_field(words: NDArray[np.uint32], mask: int) -> NDArray[np.uint8]:
    """Returns the bits of each pixel that `mask` selects, scaled to 8 bits and rounded as Pillow does."""
    selected = words.astype(np.uint64) & mask
    return (selected * 255 // (mask or 1)).astype(np.uint8)
