"""Opens image files with Pillow, within a limit on CPU time, and says why one is refused."""

import contextlib
import io
import re
import time
import warnings
from collections.abc import Iterator
from typing import Any

import pillow_heif
from PIL import (
    AvifImagePlugin,
    IcoImagePlugin,
    Image,
    ImageFile,
    PngImagePlugin,
    TiffImagePlugin,
    TiffTags,
    UnidentifiedImageError,
)

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.sizes import MIB
from triptych.tokenizer.media.workers import MediaError

JPEG_SIGNATURE = b"\xff\xd8\xff"
ICO_SIGNATURE = b"\0\0\1\0"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TOO_SLOW = "the picture takes far longer to decode than its size explains"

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
    "a video": rb"(?s).{4}ftyp(isom|iso[2-6]|mp4[12]|qt  |M4V )|\x1aE\xdf\xa3|RIFF.{4}AVI ",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "an SVG drawing": rb"(?is).{0,1000}<svg",
    "a web page": rb"(?is).{0,1000}<(!doctype )?html",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a PAM or color PFM picture": rb"P[7F]\s",
    "OpenEXR": rb"v/1\x01",
    "empty": rb"\Z",
}
"""Patterns for the start of files that are often sent by mistake, so that the error can say what one is."""
_DEEP_JPEG_FRAME = re.compile(rb"\xff[\xc1-\xc3]\x00[\x0b\x11\x14][\x09-\x10]")
_MAX_NUMBERS_PER_TAG = 2**18
"""It also bounds the number of strips or tiles in a TIFF."""
_MAX_FRACTIONS_PER_TAG = 2**12

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
AvifImagePlugin.DEFAULT_MAX_THREADS = 1
# malloc maps blocks of this size apart, and so returns them. Each thread would keep those of 16 MiB.
Image.core.set_block_size(64 * MIB)  # type: ignore[attr-defined]
# Editors' metadata and print profiles exceed the default of 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * MIB
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageError(MediaError):
    """An image is refused. The message is for the client."""


def _limit_tag_values(tag_type: int, max_values: int) -> None:
    """Makes Pillow refuse a TIFF or EXIF tag of this type that has too many values.

    Pillow has no setting for this. It would make an object of each value, with no read that could stop it.
    """
    loaders = TiffImagePlugin.ImageFileDirectory_v2._load_dispatch
    value_size, load = loaders[tag_type]

    def load_within_limit(tags: TiffImagePlugin.ImageFileDirectory_v2, data: bytes, is_legacy: bool) -> Any:
        raise_if_cancelled()
        if len(data) > max_values * value_size:
            raise ImageError(f"the picture has a tag with more than {max_values} values")
        return load(tags, data, is_legacy)

    loaders[tag_type] = (value_size, load_within_limit)


for _tag_type in TiffImagePlugin.ImageFileDirectory_v2._load_dispatch:
    if _tag_type in (TiffTags.RATIONAL, TiffTags.SIGNED_RATIONAL):
        _limit_tag_values(_tag_type, _MAX_FRACTIONS_PER_TAG)
    elif _tag_type not in (TiffTags.BYTE, TiffTags.ASCII, TiffTags.UNDEFINED):
        _limit_tag_values(_tag_type, _MAX_NUMBERS_PER_TAG)


def unsupported(kind: str) -> ImageError:
    """Returns the error for a sound file that cannot be decoded rightly. `kind` says what the file is."""
    return ImageError(f"it is {kind}, which is not supported; convert it to PNG or JPEG")


class InterruptibleFile(io.BytesIO):
    """A file whose reads fail once the job is cancelled, or the thread has used `max_seconds` of CPU time."""

    def __init__(self, data: bytes, max_seconds: float) -> None:
        super().__init__(data)
        self._deadline = time.thread_time() + max_seconds

    def read(self, size: int | None = -1, /) -> bytes:
        raise_if_cancelled()
        if time.thread_time() > self._deadline:
            raise ImageError(TOO_SLOW)
        return super().read(size)


def open_image(data: bytes, max_seconds: float) -> ImageFile.ImageFile:
    """Opens a file with Pillow. Opening and loading it may take `max_seconds` of CPU time together."""
    return Image.open(InterruptibleFile(data, max_seconds), formats=_FORMATS)


def read_largest_icon(data: bytes, max_seconds: float) -> bytes:
    """Returns an ICO file from the start of its largest image, which is a PNG file or a bare bitmap."""
    largest = IcoImagePlugin.IcoFile(InterruptibleFile(data, max_seconds)).entry[0]
    return data[largest.offset :]


@contextlib.contextmanager
def refusing_bad_image(data: bytes, max_pixels: int) -> Iterator[None]:
    """Limits the size of images in the block, and turns any failure to read `data` into an `ImageError`."""
    # Pillow refuses twice this many pixels wherever it learns a size, even of an icon's or a GIF's frame.
    Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2
    try:
        yield
    except MediaError:
        raise
    except Image.DecompressionBombError:
        limit = f"{max_pixels / 10**6:g} megapixels"
        raise ImageError(f"the picture is larger than {limit} (--max-image-pixels)") from None
    except UnidentifiedImageError:
        raise ImageError(_describe_unidentified(data)) from None
    except MemoryError:
        raise ImageError("the picture takes more memory to decode than --max-image-pixels allows") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        if re.search(r"(?i)unknown|unsupported|not supported", str(error)):
            raise ImageError(f"the picture is damaged, or of a kind that is not supported: {error}") from None
        raise ImageError(f"the picture is damaged: {error}") from None


def _describe_unidentified(data: bytes) -> str:
    """Returns the problem with a file that Pillow does not recognize, saying what it is if that is known."""
    if data.startswith(JPEG_SIGNATURE) and _DEEP_JPEG_FRAME.search(data, 0, MIB):
        return str(unsupported("a JPEG with more than 8 bits a sample"))
    if data.startswith((JPEG_SIGNATURE, PNG_SIGNATURE)):
        return "the picture is damaged: its header cannot be read"
    problem = f"not a picture in a supported format ({', '.join(_FORMATS)})"
    for kind, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, data):
            return f"it is {kind}, {problem}"
    return f"this is {problem}"
