"""Opens image files with Pillow, within a limit on CPU time, and says why one is refused."""

import contextlib
import io
import re
import time
import warnings
from collections.abc import Iterator

import pillow_heif
from PIL import AvifImagePlugin, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.sizes import MIB

JPEG_SIGNATURE = b"\xff\xd8\xff"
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
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "an SVG drawing": rb"(?is).{0,1000}<svg",
    "a web page": rb"(?is).{0,1000}<(!doctype )?html",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "empty": rb"\Z",
}
"""Patterns for the start of files that are often sent by mistake, so that the error can say what one is."""

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
AvifImagePlugin.DEFAULT_MAX_THREADS = 1
# Editors' metadata and print profiles exceed the default of 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * MIB
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageError(Exception):
    """An image is refused. The message is for the client."""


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


@contextlib.contextmanager
def refusing_bad_image(data: bytes, max_pixels: int) -> Iterator[None]:
    """Limits the size of images in the block, and turns any failure to read `data` into an `ImageError`."""
    # Pillow refuses twice this many pixels wherever it learns a size, even of an icon's or a GIF's frame.
    Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        limit = f"{max_pixels / 10**6:g} megapixels"
        raise ImageError(f"the picture is larger than {limit} (--max-image-pixels)") from None
    except UnidentifiedImageError:
        raise ImageError(_describe_unidentified(data)) from None
    except MemoryError:
        raise ImageError("the picture takes more memory to decode than --max-image-pixels allows") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ImageError(f"the picture is damaged: {error}") from None


def _describe_unidentified(data: bytes) -> str:
    """Returns the problem with a file that Pillow does not recognize, saying what it is if that is known."""
    if data.startswith((JPEG_SIGNATURE, PNG_SIGNATURE)):
        return "the picture is damaged: its header cannot be read"
    problem = f"not a picture in a supported format ({', '.join(_FORMATS)})"
    for kind, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, data):
            return f"it is {kind}, {problem}"
    return f"this is {problem}"
