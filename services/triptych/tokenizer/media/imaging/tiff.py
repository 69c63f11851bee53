"""Reads the TIFF files that Pillow refuses or misreads, such as planar, floating-point or gray with alpha.

libtiff still decompresses them: their strips or tiles are given to Pillow as a plain 8-bit gray TIFF.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL import TiffImagePlugin as Tiff
from PIL.ExifTags import Base

from triptych.tokenizer.media.imaging.channels import (
    CORRECTION,
    NUM_COLOR_CHANNELS,
    Channel,
    Channels,
    Reader,
    unpack_samples,
)
from triptych.tokenizer.media.imaging.colors import strips
from triptych.tokenizer.media.imaging.files import InterruptibleFile, unsupported
from triptych.tokenizer.media.imaging.geometry import TRANSPOSE_BY_ORIENTATION, Geometry, square_pixel_size

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_PALETTE = 3
_CMYK = 5
_YCBCR = 6
_LAB = 8
_MODE_BY_PHOTOMETRIC = {
    _WHITE_IS_ZERO: "L",
    _BLACK_IS_ZERO: "L",
    _RGB: "RGB",
    _PALETTE: "P",
    _CMYK: "CMYK",
    _YCBCR: "YCbCr",
    _LAB: "LAB",
}
_KIND_BY_SAMPLE_FORMAT = {1: "u", 2: "i", 3: "f", 4: "u"}
_BIT_DEPTHS_BY_KIND = {"u": (*range(1, 17), 32, 64), "i": (8, 16, 32, 64), "f": (16, 32, 64)}
_UNSPECIFIED_SAMPLE = 0
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2
_PLANAR = 2
_UNCOMPRESSED = 1
_PACKBITS = 32773
_WEBP = 50001
_COMPRESSIONS_WITH_PREDICTOR = (5, 8, 32946, 34925, 50000)
"""LZW, two numbers for Deflate, LZMA and Zstandard."""
_HORIZONTAL_PREDICTOR = 2
_FLOATING_POINT_PREDICTOR = 3
_MAX_SAMPLES_PER_PIXEL = 16
_BATCH_BYTES = 2**23
"""About how many bytes are decompressed in one call."""


def find_reader(data: bytes, max_pixels: int, max_seconds: float) -> Reader | None:
    """Returns a reader for a TIFF file, or None if Pillow reads it rightly."""
    try:
        image = Tiff.TiffImageFile(InterruptibleFile(data, max_seconds))
    except (SyntaxError, OSError, ValueError):
        return _TiffReader(data, read_tags(data, max_seconds), max_pixels)
    return _TiffReader(data, image.tag_v2, max_pixels) if _is_misread(image) else None


def read_tags(data: bytes, max_seconds: float, offset: int = 0) -> Tiff.ImageFileDirectory_v2:
    """Reads the directory at `offset`, or else the first. Raises OSError if it describes no image."""
    # Pillow recognizes BigTIFF only by its little-endian signature.
    header = b"II+\0" + data[4:16] if b"+" in data[:4] else data[:8]
    tags = Tiff.ImageFileDirectory_v2(header, prefix=data[:2])
    file = InterruptibleFile(data, max_seconds)
    file.seek(offset or tags.next)
    tags.load(file)
    if Tiff.IMAGEWIDTH not in tags or Tiff.IMAGELENGTH not in tags:
        raise OSError("its header cannot be read")
    return tags


def _is_misread(image: Tiff.TiffImageFile) -> bool:
    """Returns whether Pillow, which has opened a file, would give wrong pixels or fail to convert them."""
    tags = image.tag_v2
    bit_depth = tags.get(Tiff.BITSPERSAMPLE, (1,))[0]
    photometric = tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, _WHITE_IS_ZERO)
    is_planar = tags.get(Tiff.PLANAR_CONFIGURATION) == _PLANAR
    is_big_endian: bool = tags.prefix == b"MM"
    is_signed = _KIND_BY_SAMPLE_FORMAT.get(tags.get(Tiff.SAMPLEFORMAT, (1,))[0]) == "i"
    if image.mode == "La" or (image.mode == "L" and is_signed) or (image.mode in ("LA", "PA") and is_planar):
        return True
    compression = tags.get(Tiff.COMPRESSION, _UNCOMPRESSED)
    if compression == _WEBP:
        # The libtiff in Pillow's wheels lacks it, and the error would be a bare number.
        return True
    if compression != _UNCOMPRESSED:
        # libtiff has swapped the bytes, and Pillow swaps them again.
        return is_big_endian and image.mode in ("I", "F")
    if photometric == _YCBCR and image.mode != "L" and tags.get(Tiff.YCBCRSUBSAMPLING, (1, 1)) != (1, 1):
        return True
    if not is_planar:
        return False
    # Pillow reads an uncompressed plane as if it were stored just as Pillow's own images are.
    if tags.get(Tiff.FILLORDER, 1) != 1 or _PREMULTIPLIED_ALPHA in tags.get(Tiff.EXTRASAMPLES, ()):
        return True
    if bit_depth == 32:
        return is_big_endian
    if bit_depth == 8:
        return photometric not in (_BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK)
    return (bit_depth, photometric) != (1, _BLACK_IS_ZERO)


class _TiffReader(Reader):
    """The first page of a TIFF file. A segment is one of its strips or tiles."""

    def __init__(self, data: bytes, tags: Tiff.ImageFileDirectory_v2, max_pixels: int) -> None:
        self._data = data
        self._tags = tags
        self._width = int(tags[Tiff.IMAGEWIDTH])
        self._height = int(tags[Tiff.IMAGELENGTH])
        self._photometric = tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, _WHITE_IS_ZERO)
        self._compression = tags.get(Tiff.COMPRESSION, _UNCOMPRESSED)
        self._predictor = (
            tags.get(Tiff.PREDICTOR, 1) if self._compression in _COMPRESSIONS_WITH_PREDICTOR else 1
        )
        self._bit_depth = tags.get(Tiff.BITSPERSAMPLE, (1,))[0]
        self._kind = _KIND_BY_SAMPLE_FORMAT.get(tags.get(Tiff.SAMPLEFORMAT, (1,))[0], "")
        self._num_channels = tags.get(Tiff.SAMPLESPERPIXEL, 1)
        self._num_planes = self._num_channels if tags.get(Tiff.PLANAR_CONFIGURATION) == _PLANAR else 1
        self._check_supported()
        self._channels_per_plane = self._num_channels // self._num_planes
        self._dtype = np.dtype(f"{self._kind}{math.ceil(self._bit_depth / 8)}")

        self._is_tiled = Tiff.TILEWIDTH in tags
        if self._is_tiled:
            self._segment_width = tags[Tiff.TILEWIDTH]
            self._segment_height = tags[Tiff.TILELENGTH]
        else:
            self._segment_width = self._width
            self._segment_height = min(tags.get(Tiff.ROWSPERSTRIP) or self._height, self._height)
        self._num_across = math.ceil(self._width / self._segment_width)
        self._num_down = math.ceil(self._height / self._segment_height)
        self._rows_per_plane = self._height
        if self._is_tiled:
            self._rows_per_plane = self._num_across * self._num_down * self._segment_height
        num_samples = self._rows_per_plane * self._segment_width * self._num_channels
        self.num_sample_bytes = num_samples * self._dtype.itemsize

        dpi = (tags.get(Tiff.X_RESOLUTION, 1), tags.get(Tiff.Y_RESOLUTION, 1))
        size = square_pixel_size((self._width, self._height), dpi, max_pixels)
        orientation = tags.get(Base.Orientation, 1)
        self.geometry = Geometry(size, orientation if orientation in TRANSPOSE_BY_ORIENTATION else 1)

    def _check_supported(self) -> None:
        tags = self._tags
        if self._photometric not in _MODE_BY_PHOTOMETRIC:
            raise unsupported(f"a TIFF with the photometric interpretation {self._photometric}")
        if self._compression not in (_UNCOMPRESSED, _PACKBITS, *_COMPRESSIONS_WITH_PREDICTOR):
            name = Tiff.COMPRESSION_INFO.get(self._compression, self._compression)
            raise unsupported(f"a TIFF of this layout with the compression {name}")
        if len(set(tags.get(Tiff.BITSPERSAMPLE, ()))) > 1 or len(set(tags.get(Tiff.SAMPLEFORMAT, ()))) > 1:
            raise unsupported("a TIFF whose channels differ in type")
        if self._bit_depth not in _BIT_DEPTHS_BY_KIND.get(self._kind, ()):
            raise unsupported(f"a TIFF with {self._bit_depth}-bit samples of this type")
        if self._predictor > _FLOATING_POINT_PREDICTOR or (self._predictor > 1 and self._bit_depth % 8):
            raise unsupported(
                f"a TIFF with the predictor {self._predictor} for {self._bit_depth}-bit samples"
            )
        mode = _MODE_BY_PHOTOMETRIC[self._photometric]
        if mode == "YCbCr" and tags.get(Tiff.YCBCRSUBSAMPLING) != (1, 1):
            raise unsupported("a TIFF of this layout with subsampled YCbCr")
        if mode in ("P", "LAB", "YCbCr") and (
            self._kind != "u" or self._bit_depth > (8 if mode == "P" else 16)
        ):
            raise unsupported(f"a TIFF in the mode {mode} with {self._bit_depth}-bit samples of this type")
        # Nothing says which bands of a satellite's picture are its colors.
        max_channels = 2 if mode == "L" else _MAX_SAMPLES_PER_PIXEL
        if not NUM_COLOR_CHANNELS[mode] <= self._num_channels <= max_channels:
            raise unsupported(f"a TIFF with {self._num_channels} channels in the mode {mode}")

    def load(self, max_seconds: float) -> Image.Image:
        channels: list[Channel] = []
        for plane in range(self._num_planes):
            channels.extend(self._read_plane(plane, max_seconds).transpose(2, 0, 1))
        mode = _MODE_BY_PHOTOMETRIC[self._photometric]
        num_colors = NUM_COLOR_CHANNELS[mode]
        result = Channels(
            mode=mode,
            colors=channels[:num_colors],
            bit_depth=self._bit_depth,
            is_inverted=self._photometric == _WHITE_IS_ZERO,
            info={CORRECTION: "TIFF samples", "icc_profile": self._tags.get(Tiff.ICCPROFILE)},
        )
        extra_kinds = self._tags.get(Tiff.EXTRASAMPLES, (_STRAIGHT_ALPHA,))
        for kind, channel in zip(extra_kinds, channels[num_colors:], strict=False):
            if kind != _UNSPECIFIED_SAMPLE:
                result.alpha = channel
                result.matte = 0 if kind == _PREMULTIPLIED_ALPHA else None
                break
        if mode == "P":
            result.palette = (
                (np.reshape(self._tags[Tiff.COLORMAP], (3, -1)).T >> 8).astype(np.uint8).tobytes()
            )
        if mode == "LAB":
            # The last two channels are signed, whatever the sample format says.
            for channel in channels[1:3]:
                channel ^= 1 << (self._bit_depth - 1)
        return result.to_image()

    def _read_plane(self, plane: int, max_seconds: float) -> NDArray[Any]:
        """Returns one plane's samples, of shape [height, width, channels]."""
        tags = self._tags
        num_segments = self._num_across * self._num_down
        of_plane = slice(plane * num_segments, (plane + 1) * num_segments)
        offsets = (tags.get(Tiff.TILEOFFSETS) or tags.get(Tiff.STRIPOFFSETS, ()))[of_plane]
        byte_counts = (tags.get(Tiff.TILEBYTECOUNTS) or tags.get(Tiff.STRIPBYTECOUNTS, ()))[of_plane]
        if len(offsets) < num_segments or len(byte_counts) < num_segments:
            raise OSError("some of its strips or tiles are missing")

        # The segments are stacked from top to bottom, even if they are tiles.
        samples = np.empty((self._rows_per_plane, self._segment_width, self._channels_per_plane), self._dtype)
        batch_size = max(_BATCH_BYTES // samples[: self._segment_height].nbytes, 1)
        for first in range(0, num_segments, batch_size):
            batch = slice(first, first + batch_size)
            rows = samples[batch.start * self._segment_height : batch.stop * self._segment_height]
            gray = self._decompress(offsets[batch], byte_counts[batch], len(rows), max_seconds)
            for top, strip in strips(gray):
                rows[top : top + strip.height] = self._parse_rows(np.asarray(strip))
        return self._arrange_tiles(samples) if self._is_tiled else samples

    def _decompress(
        self, offsets: Sequence[int], byte_counts: Sequence[int], num_rows: int, max_seconds: float
    ) -> Image.Image:
        """Returns the bytes of consecutive segments, as a gray image with a row for each of theirs."""
        row_bytes = math.ceil(self._segment_width * self._channels_per_plane * self._bit_depth / 8)
        start = min(offsets)
        end = max(offset + count for offset, count in zip(offsets, byte_counts, strict=True))
        tags = Tiff.ImageFileDirectory_v2()
        tags[Tiff.IMAGEWIDTH] = row_bytes
        tags[Tiff.IMAGELENGTH] = num_rows
        tags[Tiff.BITSPERSAMPLE] = 8
        tags[Tiff.PHOTOMETRIC_INTERPRETATION] = _BLACK_IS_ZERO
        tags[Tiff.COMPRESSION] = self._compression
        tags[Tiff.FILLORDER] = self._tags.get(Tiff.FILLORDER, 1)
        tags[Tiff.ROWSPERSTRIP] = self._segment_height
        # Pillow counts these from the end of the tags.
        tags[Tiff.STRIPOFFSETS] = tuple(offset - start for offset in offsets)
        tags[Tiff.STRIPBYTECOUNTS] = tuple(byte_counts)
        header = b"II*\0\x08\0\0\0"
        file = b"".join([header, tags.tobytes(len(header)), memoryview(self._data)[start:end]])
        gray = Tiff.TiffImageFile(InterruptibleFile(file, max_seconds))
        # Pillow would count the bytes against its limit on pixels if it allocated them itself.
        gray.im = Image.new("L", gray.size).im
        gray.load()
        return gray

    def _parse_rows(self, rows: NDArray[np.uint8]) -> NDArray[Any]:
        """Returns the samples, of shape [rows, segment width, channels], in rows of decompressed bytes."""
        shape = (len(rows), self._segment_width, self._channels_per_plane)
        size = self._dtype.itemsize
        if self._bit_depth % 8:
            return unpack_samples(rows, self._bit_depth, shape[1] * shape[2]).reshape(shape)
        if self._predictor == _FLOATING_POINT_PREDICTOR:
            # A row has every sample's most significant byte, then the next, and so on, all as differences.
            sums = rows.reshape(len(rows), -1, self._channels_per_plane).cumsum(axis=1, dtype=np.uint8)
            big_endian = sums.reshape(len(rows), size, -1).transpose(0, 2, 1).copy()
            return big_endian.view(self._dtype.newbyteorder(">")).reshape(shape)
        byte_order = ">" if self._tags.prefix == b"MM" else "<"
        words = rows.view(f"{byte_order}u{size}").reshape(shape).astype(f"u{size}")
        if self._predictor == _HORIZONTAL_PREDICTOR:
            words = words.cumsum(axis=1, dtype=words.dtype)
        return words.view(self._dtype)

    def _arrange_tiles(self, stacked: NDArray[Any]) -> NDArray[Any]:
        """Lays tiles that are stacked from top to bottom out in their grid, and cuts off their padding."""
        tiles = stacked.reshape(self._num_down, self._num_across, self._segment_height, *stacked.shape[1:])
        grid = tiles.swapaxes(1, 2).reshape(
            self._num_down * self._segment_height, -1, self._channels_per_plane
        )
        return grid[: self._height, : self._width]
