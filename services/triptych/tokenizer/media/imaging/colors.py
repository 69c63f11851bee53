"""Converts an image of any mode, depth and color space to opaque 8-bit sRGB."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from triptych.core.cancellation import raise_if_cancelled

_STRIP_PIXELS = 2**19
_PHOTOMETRIC_WHITE_IS_ZERO = 0
_SAMPLE_FORMAT_SIGNED = 2
_SRGB_GAMMA = 1 / 2.2
_MODE_BY_ICC_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def row_ranges(width: int, height: int) -> Iterator[tuple[int, int]]:
    """Yields the (top, bottom) of strips that are small enough to copy freely. A hang-up ends the loop."""
    num_rows = max(_STRIP_PIXELS // width, 1)
    for top in range(0, height, num_rows):
        raise_if_cancelled()
        yield top, min(top + num_rows, height)


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yields the top row and a copy of each of an image's `row_ranges`."""
    for top, bottom in row_ranges(image.width, image.height):
        yield top, image.crop((0, top, image.width, bottom))


class ColorConverter:
    """Converts the colors of one loaded image, with no full-size copy besides the result."""

    def __init__(self, original: Image.Image) -> None:
        self._original = original
        self._has_alpha = original.has_transparency_data
        self._deep_gray = _DeepGrayScaler(original) if original.mode.startswith(("I", "F")) else None
        mode = self._to_8_bits(original.crop((0, 0, 1, 1))).mode
        self._icc_transform = _build_icc_transform(original.info.get("icc_profile"), mode)
        self._gamma_table = _build_gamma_table(original)

    def convert(self, background: str) -> Image.Image:
        """Returns the whole image as RGB on the color `background`. It may overwrite the original."""
        image = self._original
        if image.mode in ("P", "L"):
            # Only the 256 possible values need converting.
            values = image.crop((0, 0, 256, 1))
            values.frombytes(bytes(range(256)))
            image.putpalette(self.flatten(values, background).tobytes())
            image.info.pop("transparency", None)
            return image.convert("RGB")
        if image.mode == "RGB" and not (self._has_alpha or self._icc_transform or self._gamma_table):
            return image
        result = image if image.mode == "RGB" else Image.new("RGB", image.size, None)
        for top, strip in strips(image):
            result.paste(self.flatten(strip, background), (0, top))
        result.info.pop("transparency", None)
        return result

    def flatten(self, part: Image.Image, background: str) -> Image.Image:
        """Returns a crop or a thumbnail of the original as RGB on the color `background`."""
        part = self._to_8_bits(part)
        colors = self._to_srgb(part)
        if not self._has_alpha:
            return colors
        result = Image.new("RGB", part.size, background)
        result.paste(colors, mask=part.getchannel("A"))
        return result

    def _to_8_bits(self, part: Image.Image) -> Image.Image:
        """Returns pixels with 8 bits a channel, and with any transparency as an alpha channel."""
        if self._deep_gray:
            part = self._deep_gray.scale(part)
        if not self._has_alpha:
            return part
        return _in_mode(part, "LA" if part.mode in ("L", "LA") else "RGBA")

    def _to_srgb(self, part: Image.Image) -> Image.Image:
        if self._icc_transform:
            return self._icc_transform.apply(_in_mode(part, self._icc_transform.input_mode))
        part = _in_mode(part, "RGB")
        return part.point(self._gamma_table) if self._gamma_table else part


class _DeepGrayScaler:
    """Scales a 16-bit, 32-bit or floating-point gray image to 8 bits. Pillow would clip it at 255."""

    def __init__(self, original: Image.Image) -> None:
        tiff_tags = getattr(original, "tag_v2", {})
        self._is_signed = _SAMPLE_FORMAT_SIGNED in tiff_tags.get(SAMPLEFORMAT, ())
        self._is_inverted = tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == _PHOTOMETRIC_WHITE_IS_ZERO
        self._transparent_value = original.info.get("transparency")
        self._black = 0.0
        self._white = 1.0
        if original.mode != "F":
            bit_depth = tiff_tags.get(BITSPERSAMPLE, (16,))[0]
            self._white = 2.0**bit_depth - 1
        if original.mode.startswith("I;16") and self._white == 65535 and not self._is_signed:
            return
        all_levels = (self._read_levels(strip) for _, strip in strips(original))
        extremes = np.array([(levels.min(), levels.max()) for levels in all_levels])
        lowest = float(extremes.min())
        highest = float(extremes.max())
        if self._is_signed or self._white > 65535 or lowest < self._black or highest > self._white:
            # Measurements have no agreed black and white, so viewers stretch the range that is there.
            self._black = min(lowest, 0)
            self._white = highest

    def scale(self, part: Image.Image) -> Image.Image:
        """Returns a part of the original in mode L, or in mode LA if it has a transparent value."""
        levels = self._read_levels(part)
        levels -= self._black
        levels *= 255 / ((self._white - self._black) or 1)
        gray = levels.round(out=levels).astype(np.uint8)
        image = Image.fromarray(255 - gray if self._is_inverted else gray)
        if self._transparent_value is not None:
            image.putalpha(Image.fromarray(np.asarray(part) != self._transparent_value))
        return image

    def _read_levels(self, part: Image.Image) -> NDArray[np.float32]:
        values = np.asarray(part)
        if part.mode == "I" and not self._is_signed:
            values = values.view(np.uint32)
        levels = values.astype(np.float32)
        if part.mode == "F":
            np.nan_to_num(levels, copy=False, posinf=0, neginf=0)
        return levels


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _build_icc_transform(icc_profile: bytes | None, image_mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from a file's ICC profile to sRGB, or None if there is nothing to do."""
    if not icc_profile or image_mode == "LAB":
        return None
    # Viewers ignore a profile that is damaged, or made for another kind of image.
    with contextlib.suppress(OSError, ImageCms.PyCMSError, KeyError, TypeError, ValueError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = _MODE_BY_ICC_COLOR_SPACE[profile.profile.xcolor_space]
        fits_image = image_mode.startswith(mode) or (mode == "RGB" and image_mode in ("P", "YCbCr"))
        is_srgb = (profile.profile.profile_description or "").lower().startswith("srgb")
        if fits_image and not is_srgb:
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def _build_gamma_table(image: Image.Image) -> list[int] | None:
    """Returns the table for `Image.point` from a PNG's gamma to sRGB's, or None if there is nothing to do."""
    gamma = image.info.get("gamma")
    if not gamma or "srgb" in image.info or "icc_profile" in image.info:
        return None
    if abs(gamma / _SRGB_GAMMA - 1) <= 0.05:
        return None
    return [round(255 * (level / 255) ** (_SRGB_GAMMA / gamma)) for level in range(256)] * 3
