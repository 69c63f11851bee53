"""A picture file to the RGB pixels that a viewer shows."""

import contextlib
import io
import re
import warnings
import zlib

import pillow_heif
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.sizes import MIB
from triptych.tokenizer.media.colours import to_srgb

# Not all that Pillow knows: some of its readers run other programs.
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
_OTHER_KINDS = {
    "a PDF document": rb"%PDF",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "an SVG drawing": rb"(?is).{0,1000}<svg",
    "a web page": rb"(?is).{0,1000}<(!doctype )?html",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "empty": rb"\Z",
}
_JPEG_START, _JPEG_END, _PNG_START = b"\xff\xd8\xff", b"\xff\xd9", b"\x89PNG\r\n\x1a\n"
_MAX_MENDED_CHUNKS = 100_000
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

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
# Editors and print profiles go past the usual 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * MIB
warnings.filterwarnings("ignore", module=r"PIL\.")


def read_image(data: bytes, param: str, max_pixels: int) -> Image.Image:
    # Pillow refuses twice this, wherever it learns a size: in an icon's or an animation's frames too.
    Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2
    try:
        return _upright(_square_pixels(to_srgb(image := _decode_leniently(data)), image, max_pixels), image)
    except Image.DecompressionBombError:
        limit = f"{max_pixels / 10**6:g} megapixels"
        raise invalid(param, f"the picture is larger than {limit} (--max-image-pixels)") from None
    except UnidentifiedImageError:
        raise _unknown(data, param) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise invalid(param, f"the picture is damaged: {error}") from None


def _unknown(data: bytes, param: str) -> InvalidRequest:
    if data.startswith((_JPEG_START, _PNG_START)):
        return invalid(param, "the picture is damaged: its header cannot be read")
    kind = next(
        (f"it is {kind}, " for kind, start in _OTHER_KINDS.items() if re.match(start, data)), "this is "
    )
    return invalid(param, f"{kind}not a picture in a supported format ({', '.join(_FORMATS)})")


def _decode(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.info.get("default_image"):
        # What an animated PNG holds for programs that cannot play it.
        image.seek(1)
    if image.format == "TIFF" and image.getexif().get(_ORIENTATION_TAG) in (5, 6, 7, 8):
        # Pillow turns a TIFF as it loads it.
        image.info["dpi"] = image.info.get("dpi", (1, 1))[::-1]
    image.load()
    if image.format == "PNG" and "transparency" in image.info:
        _scale_colour_key(image, depth=data[24])
    return image


def _scale_colour_key(png: Image.Image, depth: int) -> None:
    """Pillow brings the samples to 8 bits, but not the colour that is transparent."""
    if png.mode == "L" and png.info["transparency"] < 2**depth:
        png.info["transparency"] *= 255 // (2**depth - 1)
    elif png.mode == "RGB" and depth == 16:
        png.info["transparency"] = tuple(sample >> 8 for sample in png.info["transparency"])


def _decode_leniently(data: bytes) -> Image.Image:
    """Like a viewer, passes over damage that leaves every pixel known."""
    try:
        return _decode(data)
    except (OSError, SyntaxError, ValueError):
        if data.startswith(_PNG_START):
            return _decode(_only_sound_chunks(data))
        if data.startswith(_JPEG_START):
            # If only the end marker is missing, nothing that is put before it shows.
            image = _decode(data + _JPEG_END)
            if image.tobytes() == _decode(data + b"\x55" * 64 + _JPEG_END).tobytes():
                return image
        raise


def _only_sound_chunks(png: bytes) -> bytes:
    """Leaves out text, and the optional chunks whose checksums are wrong."""
    kept, start = [_PNG_START], len(_PNG_START)
    for _ in range(_MAX_MENDED_CHUNKS):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if len(chunk := png[start:end]) < 12:
            break
        sound = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk[4:5].isupper() or (sound and chunk[6:8] != b"Xt"):
            kept.append(chunk)
        start = end
    return b"".join(kept)


def _square_pixels(pixels: Image.Image, file: Image.Image, max_pixels: int) -> Image.Image:
    """A fax or a scan may have half, or twice, as many lines to the inch as it has dots."""
    across, down = map(float, file.info.get("dpi", (1, 1))) if file.format == "TIFF" else (1, 1)
    if not (across > 0 and down > 0 and 1.25 < (stretch := max(across / down, down / across)) <= 4.5):
        return pixels
    size = round(pixels.width * max(down / across, 1)), round(pixels.height * max(across / down, 1))
    fits = pixels.width * pixels.height * stretch <= max_pixels
    return pixels.resize(size, Image.Resampling.BILINEAR) if fits else pixels


def _upright(pixels: Image.Image, file: Image.Image) -> Image.Image:
    # Not ImageOps.exif_transpose, which rewrites the EXIF and so fails on damage in other tags.
    with contextlib.suppress(Exception):
        return pixels.transpose(_TURNS[file.getexif()[_ORIENTATION_TAG]])
    return pixels
