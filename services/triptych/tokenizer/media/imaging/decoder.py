"""Checks or decodes an image file in the current thread."""

from dataclasses import dataclass, replace

from PIL import Image

from triptych.tokenizer.media.imaging.background import DEFAULT_BACKGROUND, choose_background
from triptych.tokenizer.media.imaging.channels import CORRECTION
from triptych.tokenizer.media.imaging.colors import ColorConverter
from triptych.tokenizer.media.imaging.files import refusing_bad_image
from triptych.tokenizer.media.imaging.geometry import TRANSPOSE_BY_ORIENTATION, Geometry, read_orientation
from triptych.tokenizer.media.imaging.header import ImageHeader
from triptych.tokenizer.media.imaging.loader import load_image


@dataclass(frozen=True)
class ImageSummary:
    """What a prompt's layout and cache keys need to know of an image."""

    size: tuple[int, int]
    """The (width, height) of the decoded pixels."""
    corrections: tuple[str, ...] = ()
    """Names each way in which the pixels differ from those of version 0.1.0. Cache keys include them."""


def check(data: bytes, header: ImageHeader) -> ImageSummary:
    """Reads all of a file without converting its colors. Raises `ImageError` if `decode` would."""
    with refusing_bad_image(data, header.max_pixels):
        image = load_image(data, header.max_pixels, header.max_seconds, is_draft=True)
        corrections = [image.info[CORRECTION]] if CORRECTION in image.info else []
        background = choose_background(image)
        if background != DEFAULT_BACKGROUND:
            corrections.append(f"{background} background")
        return ImageSummary(_read_geometry(image, header).size, tuple(corrections))


def decode(data: bytes, header: ImageHeader) -> Image.Image:
    """Returns a file's RGB pixels. Raises `ImageError` for a bad file."""
    with refusing_bad_image(data, header.max_pixels):
        image = load_image(data, header.max_pixels, header.max_seconds)
        geometry = _read_geometry(image, header)
        # Each step replaces `image`, so that at most two copies exist at a time.
        image = ColorConverter(image).convert(choose_background(image))
        if image.size != geometry.stretched_size:
            image = image.resize(geometry.stretched_size, Image.Resampling.BILINEAR)
        if geometry.orientation in TRANSPOSE_BY_ORIENTATION:
            image = image.transpose(TRANSPOSE_BY_ORIENTATION[geometry.orientation])
        return image


def _read_geometry(image: Image.Image, header: ImageHeader) -> Geometry:
    """Completes the header's geometry from the loaded image."""
    if image.format == "PNG":
        return replace(header.geometry, orientation=read_orientation(image))
    if image.format == "HEIF":
        # libheif knows the size for sure only once it has cropped and turned the pixels.
        return replace(header.geometry, stretched_size=image.size)
    return header.geometry
