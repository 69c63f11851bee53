"""Loads the first frame or page of an image file, in the file's own mode."""

import hashlib
import re

from PIL import Image

from triptych.tokenizer.media.imaging import bmp, png, psd, tiff
from triptych.tokenizer.media.imaging.channels import CORRECTION, Reader
from triptych.tokenizer.media.imaging.colors import strips
from triptych.tokenizer.media.imaging.files import (
    ICO_SIGNATURE,
    JPEG_SIGNATURE,
    PNG_SIGNATURE,
    open_image,
    read_largest_icon,
)

_JPEG_END_MARKER = b"\xff\xd9"
_LOSSLESS_JPEG_FRAME = re.compile(rb"\xff[\xc3\xc7\xcb\xcf]\x00")


def find_reader(data: bytes, max_pixels: int, max_seconds: float) -> Reader | None:
    """Returns a reader for a file that Pillow would refuse or misread, or None for any other file."""
    if data.startswith(tiff.SIGNATURES):
        return tiff.find_reader(data, max_pixels, max_seconds)
    if data.startswith(psd.SIGNATURE):
        return psd.find_reader(data, max_seconds)
    if data.startswith(bmp.SIGNATURE):
        return bmp.find_reader(data, max_seconds)
    return None


def load_image(data: bytes, max_pixels: int, max_seconds: float, *, is_draft: bool = False) -> Image.Image:
    """Loads an image and, like a viewer, ignores damage that leaves every pixel known.

    A draft finds the same damage, but a JPEG may come out at an eighth of its size.
    """
    if reader := find_reader(data, max_pixels, max_seconds):
        return reader.load(max_seconds)
    if data.startswith(ICO_SIGNATURE):
        return _load_icon(data, max_seconds)
    try:
        return _load(data, max_seconds, is_draft=is_draft)
    except (OSError, SyntaxError, ValueError) as error:
        if not data.startswith((PNG_SIGNATURE, JPEG_SIGNATURE)):
            raise
        # The traceback holds the pixels that were read so far.
        first_error = error.with_traceback(None)
    if data.startswith(PNG_SIGNATURE):
        return _load(png.drop_suspect_chunks(data), max_seconds)
    # If only the end marker is missing, filler bytes before it change no pixel.
    digest_with_filler = _digest(_load(data + b"\x55" * 64 + _JPEG_END_MARKER, max_seconds))
    image = _load(data + _JPEG_END_MARKER, max_seconds)
    if _digest(image) != digest_with_filler:
        raise first_error
    return image


def _load(data: bytes, max_seconds: float, *, is_draft: bool = False) -> Image.Image:
    image = open_image(data, max_seconds)
    if image.info.get("default_image"):
        # This frame of an animated PNG is only for programs that cannot play it.
        image.seek(1)
    if is_draft and data.startswith(JPEG_SIGNATURE) and image.fp:
        # libjpeg cannot scale a lossless file, and Pillow does not notice.
        header_length = image.fp.tell()
        if not _LOSSLESS_JPEG_FRAME.search(data, 0, header_length):
            image.draft(None, (1, 1))
    image.load()
    if image.format == "PNG" and "transparency" in image.info:
        png.scale_transparent_color(image, data)
    if image.format == "BMP":
        bmp.ignore_unused_alpha(image)
    return image


def _load_icon(data: bytes, max_seconds: float) -> Image.Image:
    largest = read_largest_icon(data, max_seconds)
    is_png = largest.startswith(PNG_SIGNATURE)
    if is_png and any(chunk_type == b"tRNS" for chunk_type, _ in png.read_chunks(largest)):
        # Pillow's icon reader drops a PNG's transparent colors.
        image = _load(largest, max_seconds)
        image.info[CORRECTION] = "icon transparency"
        return image
    image = _load(data, max_seconds)
    if not is_png:
        bmp.ignore_unused_alpha(image)
    return image


def _digest(image: Image.Image) -> bytes:
    """Hashes an image's pixels, so that two can be compared without holding both."""
    digest = hashlib.sha256()
    for _, strip in strips(image):
        digest.update(strip.tobytes())
    return digest.digest()
