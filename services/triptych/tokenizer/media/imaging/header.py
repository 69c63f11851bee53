"""Finds an image's size, and what decoding it will cost, without decoding it."""

import io
import math
import struct
from dataclasses import dataclass, replace

from PIL import BmpImagePlugin, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from triptych.core.limits import MAX_IMAGE_SIDE, MAX_JPEG_SCANS, max_bytes_per_image
from triptych.core.sizes import MIB
from triptych.tokenizer.media.imaging import png
from triptych.tokenizer.media.imaging.channels import Reader
from triptych.tokenizer.media.imaging.files import (
    ICO_SIGNATURE,
    PNG_SIGNATURE,
    ImageError,
    open_image,
    read_largest_icon,
    refusing_bad_image,
)
from triptych.tokenizer.media.imaging.geometry import (
    ORIENTATIONS_THAT_SWAP_AXES,
    Geometry,
    read_orientation,
    square_pixel_size,
)
from triptych.tokenizer.media.imaging.loader import find_reader

_MAX_HEADER_SECONDS = 2
_MAX_DECODE_SECONDS = 120
_JPEG_START_OF_SCAN = b"\xff\xda\x00"
"""A scan's marker and the first byte of its length. Compressed pixels never contain it."""
_USUAL_JPEG_SCANS = 32
_MAX_SAMPLE_BYTES_ON_THREAD = 16 * MIB
_STRIP_BYTES = 16 * MIB
"""The memory of the copies of one strip, while its colors are converted."""
_WORKER_SECONDS = 0.3
_WORKER_BYTES = 128 * MIB
"""The time to start a subprocess for decoding, and its memory before it reads the file."""


@dataclass(frozen=True)
class _Codec:
    """Rough costs of decoding and converting an image, and how large a one may be decoded on a thread."""

    ns_per_pixel: float
    ns_per_file_byte: float
    bytes_per_pixel: float
    max_pixels_on_thread: float


_INCREMENTAL = _Codec(ns_per_pixel=15, ns_per_file_byte=30, bytes_per_pixel=8, max_pixels_on_thread=math.inf)
"""Decoders that release the GIL and read the file piece by piece, so that a hang-up stops them."""
_ANIMATED_PNG = replace(_INCREMENTAL, ns_per_pixel=40, bytes_per_pixel=16)
_PROGRESSIVE_JPEG = replace(_INCREMENTAL, ns_per_pixel=25, bytes_per_pixel=12)
_WHOLE_FRAME = _Codec(ns_per_pixel=40, ns_per_file_byte=75, bytes_per_pixel=24, max_pixels_on_thread=17e6)
"""Decoders that cannot be stopped, and that copy the whole frame while they hold the GIL."""
_PURE_PYTHON = _Codec(ns_per_pixel=100, ns_per_file_byte=500, bytes_per_pixel=24, max_pixels_on_thread=1e5)
_CODECS_BY_FORMAT = {
    "WEBP": _WHOLE_FRAME,
    "HEIF": _WHOLE_FRAME,
    # The frame in an AVIF file may be far larger than its header says.
    "AVIF": replace(_WHOLE_FRAME, bytes_per_pixel=32, max_pixels_on_thread=0),
    # Pillow holds the GIL for as long as OpenJPEG runs.
    "JPEG2000": _Codec(ns_per_pixel=60, ns_per_file_byte=150, bytes_per_pixel=48, max_pixels_on_thread=0),
}


@dataclass(frozen=True)
class ImageHeader:
    """What is known of an image before it is decoded."""

    geometry: Geometry
    """It lacks a PNG's orientation, which may follow the pixels."""
    max_pixels: int
    """The limit that the image was opened under."""
    decode_seconds: float
    """An estimate of the CPU time of decoding."""
    decode_bytes: int
    """An estimate of the peak memory of decoding. A subprocess is held to it."""
    needs_subprocess: bool
    """Whether decoding on a thread could stall the event loop, or go on long after a hang-up."""

    @property
    def num_pixels(self) -> int:
        return math.prod(self.geometry.size)

    @property
    def max_seconds(self) -> float:
        """The CPU time after which decoding is given up. It allows for a far slower processor."""
        return min(5 + 20 * self.decode_seconds, _MAX_DECODE_SECONDS)


def read_header(data: bytes, max_pixels: int) -> ImageHeader:
    """Returns a file's header. Raises `ImageError` if it is no image, or too large a one."""
    with refusing_bad_image(data, max_pixels):
        geometry, codec = _identify(data, max_pixels)
        num_pixels = math.prod(geometry.size)
        if num_pixels > max_pixels:
            raise Image.DecompressionBombError
    if max(geometry.size) > MAX_IMAGE_SIDE:
        raise ImageError(f"the picture is more than {MAX_IMAGE_SIDE} pixels wide or high")

    seconds = (num_pixels * codec.ns_per_pixel + len(data) * codec.ns_per_file_byte) / 1e9
    num_bytes = int(num_pixels * codec.bytes_per_pixel) + 3 * len(data) + _STRIP_BYTES
    needs_subprocess = num_pixels > codec.max_pixels_on_thread
    if needs_subprocess:
        seconds += _WORKER_SECONDS
        num_bytes += _WORKER_BYTES
    return ImageHeader(
        geometry=geometry,
        max_pixels=max_pixels,
        decode_seconds=seconds,
        decode_bytes=min(num_bytes, max_bytes_per_image(max_pixels)),
        needs_subprocess=needs_subprocess,
    )


def _identify(data: bytes, max_pixels: int) -> tuple[Geometry, _Codec]:
    # Pillow allocates a whole frame as it opens an icon or an animated PNG.
    if data.startswith(PNG_SIGNATURE):
        return _identify_png(data)
    if data.startswith(ICO_SIGNATURE):
        return _identify_icon(data)
    if reader := find_reader(data, max_pixels, _MAX_HEADER_SECONDS):
        return reader.geometry, _reader_codec(reader)
    image = open_image(data, _MAX_HEADER_SECONDS)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _identify_tiff(image, max_pixels)
    geometry = Geometry(image.size, read_orientation(image))
    if image.format in ("JPEG", "MPO"):
        return geometry, _jpeg_codec(data)
    if image.format in _CODECS_BY_FORMAT:
        return geometry, _CODECS_BY_FORMAT[image.format]
    return geometry, _PURE_PYTHON if _has_python_decoder(image) else _INCREMENTAL


def _identify_png(data: bytes) -> tuple[Geometry, _Codec]:
    sizes = []
    codec = _INCREMENTAL
    compressed_metadata_bytes = 0
    for chunk_type, chunk in png.read_chunks(data):
        if chunk_type == b"IHDR" and len(chunk) >= 16:
            sizes.append(struct.unpack_from(">II", chunk, 8))
        elif chunk_type == b"acTL":
            codec = _ANIMATED_PNG
        elif chunk_type in (b"iCCP", b"zTXt", b"iTXt"):
            compressed_metadata_bytes += len(chunk)
    if len(set(sizes)) != 1 or 0 in sizes[0]:
        raise UnidentifiedImageError
    # A byte of metadata may inflate to a thousand.
    ns_per_file_byte = codec.ns_per_file_byte + 2000 * compressed_metadata_bytes / len(data)
    return Geometry(sizes[0]), replace(codec, ns_per_file_byte=ns_per_file_byte)


def _identify_icon(data: bytes) -> tuple[Geometry, _Codec]:
    """Identifies an icon by its largest image, whose size the directory may understate."""
    embedded = read_largest_icon(data, _MAX_HEADER_SECONDS)
    if embedded.startswith(PNG_SIGNATURE):
        return _identify_png(embedded)
    width, height = BmpImagePlugin.DibImageFile(io.BytesIO(embedded)).size
    # The height counts the colors and then the mask.
    return Geometry((width, height // 2)), _PURE_PYTHON


def _identify_tiff(image: TiffImagePlugin.TiffImageFile, max_pixels: int) -> tuple[Geometry, _Codec]:
    size = (image.tag_v2[TiffImagePlugin.IMAGEWIDTH], image.tag_v2[TiffImagePlugin.IMAGELENGTH])
    dpi = image.info.get("dpi", (1, 1))
    if read_orientation(image) in ORIENTATIONS_THAT_SWAP_AXES:
        # Pillow rotates a TIFF as it loads it.
        size = size[::-1]
        dpi = dpi[::-1]
    geometry = Geometry(square_pixel_size(size, dpi, max_pixels))
    tile_width = image.tag_v2.get(TiffImagePlugin.TILEWIDTH, 0)
    tile_height = image.tag_v2.get(TiffImagePlugin.TILELENGTH, 0)
    # libtiff decodes whole tiles, however little of them lies inside the image.
    if tile_width * tile_height > max(image.width * image.height, 2048**2):
        return geometry, replace(_WHOLE_FRAME, max_pixels_on_thread=0)
    return geometry, _WHOLE_FRAME


def _reader_codec(reader: Reader) -> _Codec:
    """Returns the costs of one of this package's own readers, which grow with the size of the samples."""
    sample_bytes = reader.num_sample_bytes / math.prod(reader.geometry.size)
    return _Codec(
        ns_per_pixel=30 + 15 * sample_bytes,
        ns_per_file_byte=30,
        bytes_per_pixel=12 + 3 * sample_bytes,
        max_pixels_on_thread=_MAX_SAMPLE_BYTES_ON_THREAD / sample_bytes,
    )


def _jpeg_codec(data: bytes) -> _Codec:
    """Returns the costs of a JPEG file, which grow with its number of scans. Refuses too many."""
    overlap = len(_JPEG_START_OF_SCAN) - 1
    # Each call holds the GIL.
    num_scans = sum(
        data.count(_JPEG_START_OF_SCAN, start, start + MIB + overlap) for start in range(0, len(data), MIB)
    )
    if num_scans > MAX_JPEG_SCANS:
        raise ImageError(f"the JPEG file has more than {MAX_JPEG_SCANS} scans")
    if num_scans > _USUAL_JPEG_SCANS:
        return replace(_PROGRESSIVE_JPEG, ns_per_pixel=2 * num_scans, max_pixels_on_thread=1e6)
    return _PROGRESSIVE_JPEG if num_scans > 1 else _INCREMENTAL


def _has_python_decoder(image: ImageFile.ImageFile) -> bool:
    """Returns whether Pillow decodes a file in Python, as it does QOI, run-length BMP and deep PNM."""
    return any(tile[0] in Image.DECODERS for tile in image.tile)
