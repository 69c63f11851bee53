"""Decodes an image file to the pixels that a viewer shows: upright 8-bit sRGB, with transparency on white."""

import contextlib
import io
import re
import warnings
import zlib
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.sizes import MIB
from triptych.models.processing import ImageAttachment, ProcessorOptions
from triptych.telemetry.traces import span
from triptych.tokenizer.media.keys import MediaKeys

_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "GIF",
    "BMP",
    "TIFF",
    "AVIF",
    "HEIF",
    "JPEG2000",
    "ICO",
    "PPM",
    "PSD",
    "PCX",
    "QOI",
)
"""The formats that are read. Pillow knows more, but some of its readers run other programs."""
_UNSUPPORTED_SIGNATURES = {
    "a PDF document": rb"%PDF",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "an SVG drawing": rb"(?is).{0,1000}<svg",
    "a web page": rb"(?is).{0,1000}<(!doctype )?html",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "empty": rb"\Z",
}
"""Patterns for the start of files that are often sent by mistake, so that the error can say what one is."""

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_END_MARKER = b"\xff\xd9"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_CHUNK_OVERHEAD = 12
"""The bytes of a PNG chunk's length, type and checksum."""
_MAX_PNG_CHUNKS = 100_000

_ORIENTATION_TAG = 274
_BITS_PER_SAMPLE_TAG = 258
_PHOTOMETRIC_TAG = 262
_PHOTOMETRIC_WHITE_IS_ZERO = 0
_SAMPLE_FORMAT_TAG = 339
_SAMPLE_FORMAT_SIGNED = 2
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ORIENTATIONS_THAT_SWAP_AXES = (5, 6, 7, 8)

_SRGB_GAMMA = 1 / 2.2
_MODE_BY_ICC_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
# Editors' metadata and print profiles exceed the default of 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * MIB
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageFile(ImageAttachment):
    """An image of a request, kept as the bytes of its file, since pixels are too large to wait in a queue.

    The file is decoded once here, to refuse it if it is damaged, and again on an encoder cache miss.
    """

    def __init__(self, data: bytes, param: str, keys: MediaKeys, max_pixels: int) -> None:
        self._data = data
        self._param = param
        self._keys = keys
        self._max_pixels = max_pixels
        self.width, self.height = self.decode().size

    def cache_key(self, options: ProcessorOptions) -> str:
        return self._keys.key(self._data, options)

    def decode(self) -> Image.Image:
        with span("read image"):
            return decode_image(self._data, self._param, self._max_pixels)


def decode_image(data: bytes, param: str, max_pixels: int) -> Image.Image:
    """Returns a file's RGB pixels. Refuses, naming the request's field `param`, a bad or oversized image."""
    # Pillow refuses twice this many pixels wherever it learns a size, even of an icon's or a GIF's frame.
    Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2
    try:
        original = _load_leniently(data)
        image = _to_srgb(original)
        image = _correct_aspect_ratio(image, original, max_pixels)
        return _apply_orientation(image, original)
    except Image.DecompressionBombError:
        limit = f"{max_pixels / 10**6:g} megapixels"
        raise invalid(param, f"the picture is larger than {limit} (--max-image-pixels)") from None
    except UnidentifiedImageError:
        raise _unidentified_error(data, param) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise invalid(param, f"the picture is damaged: {error}") from None


def _unidentified_error(data: bytes, param: str) -> InvalidRequest:
    """Returns the error for a file that Pillow does not recognize, saying what it is if that is known."""
    if data.startswith((_JPEG_SIGNATURE, _PNG_SIGNATURE)):
        return invalid(param, "the picture is damaged: its header cannot be read")
    problem = f"not a picture in a supported format ({', '.join(_FORMATS)})"
    for kind, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, data):
            return invalid(param, f"it is {kind}, {problem}")
    return invalid(param, f"this is {problem}")


# Reading the file.


def _load_leniently(data: bytes) -> Image.Image:
    """Loads an image and, like a viewer, ignores damage that leaves every pixel known."""
    try:
        return _load(data)
    except (OSError, SyntaxError, ValueError):
        if data.startswith(_PNG_SIGNATURE):
            return _load(_drop_suspect_png_chunks(data))
        if data.startswith(_JPEG_SIGNATURE):
            # If only the end marker is missing, filler bytes before it change no pixel.
            image = _load(data + _JPEG_END_MARKER)
            with_filler = _load(data + b"\x55" * 64 + _JPEG_END_MARKER)
            if image.tobytes() == with_filler.tobytes():
                return image
        raise


def _load(data: bytes) -> Image.Image:
    """Loads a file's first frame or page, in the file's own mode."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.info.get("default_image"):
        # This frame of an animated PNG is only for programs that cannot play it.
        image.seek(1)
    if image.format == "TIFF" and image.getexif().get(_ORIENTATION_TAG) in _ORIENTATIONS_THAT_SWAP_AXES:
        # Pillow rotates a TIFF as it loads it, but does not swap the resolutions.
        image.info["dpi"] = image.info.get("dpi", (1, 1))[::-1]
    image.load()
    if image.format == "PNG" and "transparency" in image.info:
        _scale_transparent_color(image, bit_depth=data[_PNG_BIT_DEPTH_OFFSET])
    return image


def _scale_transparent_color(png: Image.Image, bit_depth: int) -> None:
    """Scales a PNG's transparent color to 8 bits, as Pillow has done only for the pixels."""
    if png.mode == "L" and png.info["transparency"] < 2**bit_depth:
        png.info["transparency"] *= 255 // (2**bit_depth - 1)
    elif png.mode == "RGB" and bit_depth == 16:
        png.info["transparency"] = tuple(value >> 8 for value in png.info["transparency"])


def _drop_suspect_png_chunks(png: bytes) -> bytes:
    """Returns a PNG without its text chunks, and without the optional chunks whose checksums are wrong."""
    kept = [_PNG_SIGNATURE]
    start = len(_PNG_SIGNATURE)
    for _ in range(_MAX_PNG_CHUNKS):
        end = start + _PNG_CHUNK_OVERHEAD + int.from_bytes(png[start : start + 4])
        chunk = png[start:end]
        if len(chunk) < _PNG_CHUNK_OVERHEAD:
            break
        chunk_type = chunk[4:8]
        is_critical = chunk_type[:1].isupper()
        is_text = chunk_type.endswith(b"Xt")
        is_intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if is_critical or (is_intact and not is_text):
            kept.append(chunk)
        start = end
    return b"".join(kept)


# Colors.


def _to_srgb(original: Image.Image) -> Image.Image:
    """Converts an image of any mode, depth and color space to 8-bit sRGB on a white background."""
    image = _to_8_bit_gray(original) if original.mode.startswith(("I", "F")) else original
    if not image.has_transparency_data:
        return _convert_color_space(image, original.info)
    image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    alpha = image.getchannel("A")
    image = _convert_color_space(image, original.info)
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=alpha)
    return background


def _to_8_bit_gray(original: Image.Image) -> Image.Image:
    """Scales a 16-bit, 32-bit or floating-point gray image to 8 bits. Pillow would clip it at 255."""
    values = np.asarray(original)
    tiff_tags = getattr(original, "tag_v2", {})
    is_signed = _SAMPLE_FORMAT_SIGNED in tiff_tags.get(_SAMPLE_FORMAT_TAG, ())
    if original.mode == "I" and not is_signed:
        values = values.view(np.uint32)
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)

    black = 0.0
    white = 1.0
    if original.mode != "F":
        bit_depth = tiff_tags.get(_BITS_PER_SAMPLE_TAG, (16,))[0]
        white = 2.0**bit_depth - 1
    if is_signed or white > 65535 or levels.min() < black or levels.max() > white:
        # Measurements have no agreed black and white, so viewers stretch the range that is there.
        black = min(float(levels.min()), 0)
        white = float(levels.max())
    levels -= black
    levels *= 255 / ((white - black) or 1)
    gray = levels.round(out=levels).astype(np.uint8)
    if tiff_tags.get(_PHOTOMETRIC_TAG) == _PHOTOMETRIC_WHITE_IS_ZERO:
        gray = 255 - gray

    image = Image.fromarray(gray)
    if "transparency" in original.info:
        image.putalpha(Image.fromarray(values != original.info["transparency"]))
    return image


def _convert_color_space(image: Image.Image, info: dict[Any, Any]) -> Image.Image:
    """Converts to RGB through the ICC profile or the gamma in the file's metadata, `info`."""
    if info.get("icc_profile") and image.mode != "LAB":
        # Viewers ignore a profile that is damaged, or made for another kind of image.
        with contextlib.suppress(OSError, ImageCms.PyCMSError, KeyError, TypeError, ValueError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(info["icc_profile"]))
            mode = _MODE_BY_ICC_COLOR_SPACE[profile.profile.xcolor_space]
            fits_image = image.mode.startswith(mode) or (mode == "RGB" and image.mode in ("P", "YCbCr"))
            is_srgb = (profile.profile.profile_description or "").lower().startswith("srgb")
            if fits_image and not is_srgb:
                srgb = ImageCms.createProfile("sRGB")
                converted = ImageCms.profileToProfile(image.convert(mode), profile, srgb, outputMode="RGB")
                return converted or image
    if image.mode != "RGB":
        image = image.convert("RGB")
    gamma = info.get("gamma")
    if gamma and "srgb" not in info and "icc_profile" not in info and abs(gamma / _SRGB_GAMMA - 1) > 0.05:
        lookup_table = [round(255 * (level / 255) ** (_SRGB_GAMMA / gamma)) for level in range(256)]
        return image.point(lookup_table * 3)
    return image


# Geometry.


def _correct_aspect_ratio(image: Image.Image, original: Image.Image, max_pixels: int) -> Image.Image:
    """Makes a TIFF's pixels square. A fax or a scan may have twice the resolution in one direction."""
    if original.format != "TIFF":
        return image
    x_dpi, y_dpi = map(float, original.info.get("dpi", (1, 1)))
    if not (x_dpi > 0 and y_dpi > 0):
        return image
    stretch = max(x_dpi / y_dpi, y_dpi / x_dpi)
    if not 1.25 < stretch <= 4.5 or image.width * image.height * stretch > max_pixels:
        return image
    width = round(image.width * max(y_dpi / x_dpi, 1))
    height = round(image.height * max(x_dpi / y_dpi, 1))
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _apply_orientation(image: Image.Image, original: Image.Image) -> Image.Image:
    """Rotates or flips the image as its EXIF orientation says, if it has one that can be read."""
    # ImageOps.exif_transpose rewrites the EXIF, and so fails on damage in other tags.
    with contextlib.suppress(Exception):
        orientation = original.getexif()[_ORIENTATION_TAG]
        return image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    return image
