"""A picture file to the RGB pixels that a viewer shows."""

import contextlib
import io
import warnings

import numpy as np
from PIL import Image, UnidentifiedImageError

from triptych.core.errors import invalid
from triptych.core.limits import MAX_IMAGE_PIXELS

# Not all that Pillow knows: some of its readers run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# The limit is checked below, with a message that names the content part.
Image.MAX_IMAGE_PIXELS = None
warnings.filterwarnings("ignore", module=r"PIL\.")


def read_image(data: bytes, param: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= MAX_IMAGE_PIXELS:
            image.load()
            return _as_rgb(_upright(image))
    except UnidentifiedImageError:
        raise invalid(param, f"this is not a picture in a supported format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise invalid(param, f"the picture is damaged: {error}") from None
    size = f"{image.width} x {image.height}"
    raise invalid(
        param, f"the picture has {size} pixels, and the limit is {MAX_IMAGE_PIXELS // 10**6} megapixels"
    )


def _upright(image: Image.Image) -> Image.Image:
    # Not ImageOps.exif_transpose, which rewrites the EXIF and so fails on damage in other tags.
    with contextlib.suppress(Exception):
        return image.transpose(_TURNS[image.getexif()[_ORIENTATION_TAG]])
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
