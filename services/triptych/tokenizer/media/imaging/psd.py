"""Reads the merged image of the Photoshop files that Pillow refuses or misreads, such as 16-bit ones."""

import math
import struct
from collections.abc import Sequence

import numpy as np
from PIL import Image

from triptych.tokenizer.media.imaging.channels import (
    CORRECTION,
    NUM_COLOR_CHANNELS,
    Channel,
    Channels,
    Reader,
    unpack_samples,
)
from triptych.tokenizer.media.imaging.colors import row_ranges, strips
from triptych.tokenizer.media.imaging.files import InterruptibleFile, unsupported
from triptych.tokenizer.media.imaging.geometry import Geometry

SIGNATURE = b"8BPS"

_HEADER = struct.Struct(">4xH6xHIIHH")
_LARGE_DOCUMENT_VERSION = 2
_MULTICHANNEL = 7
_MODE_BY_COLOR_MODE = {0: "L", 1: "L", 2: "P", 3: "RGB", 4: "CMYK", _MULTICHANNEL: "L", 8: "L", 9: "LAB"}
_DTYPE_BY_BIT_DEPTH = {1: "u1", 8: "u1", 16: ">u2", 32: ">f4"}
_RAW = 0
_PACKBITS = 1

_ICC_PROFILE_RESOURCE = 1039
_TRANSPARENT_INDEX_RESOURCE = 1047
_ALPHA_IDS_RESOURCE = 1053
_VERSION_INFO_RESOURCE = 1057
_ROUNDING_TOLERANCE = 0.01


def find_reader(data: bytes, max_seconds: float) -> Reader | None:
    """Returns a reader for a PSD or PSB file, or None if Pillow reads it rightly."""
    reader = _PsdReader(data, max_seconds)
    return None if reader.is_plain else reader


class _PsdReader(Reader):
    """A Photoshop file: a header, a palette, resources, layers, and then each channel of the merged image."""

    def __init__(self, data: bytes, max_seconds: float) -> None:
        self._data = data
        file = InterruptibleFile(data, max_seconds)
        version, num_channels, height, width, bit_depth, color_mode = _HEADER.unpack(file.read(_HEADER.size))
        if color_mode not in _MODE_BY_COLOR_MODE or bit_depth not in _DTYPE_BY_BIT_DEPTH:
            raise unsupported(f"a {bit_depth}-bit PSD in the color mode {color_mode}")
        if color_mode == _MULTICHANNEL and num_channels > 1:
            raise unsupported("a multichannel PSD")
        self.geometry = Geometry((width, height))
        self._is_large_document = version == _LARGE_DOCUMENT_VERSION
        self._num_channels: int = num_channels
        self._bit_depth: int = bit_depth
        self._mode = _MODE_BY_COLOR_MODE[color_mode]
        self._num_colors = NUM_COLOR_CHANNELS[self._mode]
        if num_channels < self._num_colors:
            raise OSError("it has too few channels")

        self._palette = file.read(_read_int(file, 4))
        self._resources = _read_resources(file)
        num_layers = self._read_layer_count(file)
        # A deep file keeps its layers elsewhere, and counts none here.
        may_have_layers = num_layers or bit_depth > 8
        if may_have_layers and self._resources.get(_VERSION_INFO_RESOURCE, b"")[4:5] == b"\0":
            raise unsupported('a PSD that was saved without "Maximize Compatibility"')
        self._has_alpha = num_channels > self._num_colors and self._is_extra_channel_alpha(num_layers)
        self._compression = _read_int(file, 2)
        if self._compression not in (_RAW, _PACKBITS):
            raise unsupported("a PSD whose merged image has ZIP compression")
        self._pixels_offset = file.tell()
        self._row_bytes: int = math.ceil(width * bit_depth / 8)
        self.num_sample_bytes = (self._num_colors + self._has_alpha) * height * max(self._row_bytes, width)

    @property
    def is_plain(self) -> bool:
        """Whether the file has 8 bits, no transparency, and no further channel that would confuse Pillow."""
        if self._is_large_document or self._bit_depth != 8:
            return False
        if self._has_alpha or (self._mode == "P" and _TRANSPARENT_INDEX_RESOURCE in self._resources):
            return False
        is_taken_for_alpha = self._mode == "RGB" and self._num_channels == 4
        return self._num_channels == self._num_colors or (
            self._compression == _RAW and not is_taken_for_alpha
        )

    def _read_layer_count(self, file: InterruptibleFile) -> int:
        """Moves past the layers, and returns their signed count."""
        length_size = 8 if self._is_large_document else 4
        section_length = _read_int(file, length_size)
        end = file.tell() + section_length
        num_layers = 0
        if section_length and _read_int(file, length_size):
            num_layers = int.from_bytes(file.read(2), signed=True)
        file.seek(end)
        return num_layers

    def _is_extra_channel_alpha(self, num_layers: int) -> bool:
        """Returns whether the channel after the colors is transparency, not a selection or a spot color."""
        if num_layers:
            return num_layers < 0
        # Photoshop numbers saved selections from 1.
        return not any(self._resources.get(_ALPHA_IDS_RESOURCE, b"")[:4])

    def load(self, max_seconds: float) -> Image.Image:
        channels = [self._read_channel(index) for index in range(self._num_colors + self._has_alpha)]
        result = Channels(
            mode=self._mode,
            colors=channels[: self._num_colors],
            bit_depth=self._bit_depth,
            is_inverted=self._mode == "CMYK" or self._bit_depth == 1,
            info={CORRECTION: "PSD channels"},
        )
        if self._has_alpha:
            result.alpha = channels[-1]
            if self._mode in ("L", "RGB", "CMYK") and _is_blended_with_white(result.colors, result.alpha):
                result.matte = 1
        is_rgba = self._mode == "RGB" and self._has_alpha and self._num_channels == 4
        if is_rgba and self._bit_depth == 8 and result.matte is None:
            # Pillow read this one rightly.
            del result.info[CORRECTION]
        if _ICC_PROFILE_RESOURCE in self._resources:
            result.info["icc_profile"] = self._resources[_ICC_PROFILE_RESOURCE]
        elif self._bit_depth == 32:
            result.info["gamma"] = 1.0
        if self._mode == "P":
            result.palette = np.frombuffer(self._palette, np.uint8).reshape(3, 256).T.tobytes()
            if _TRANSPARENT_INDEX_RESOURCE in self._resources:
                result.info["transparency"] = int.from_bytes(self._resources[_TRANSPARENT_INDEX_RESOURCE])
        return result.to_image()

    def _read_channel(self, index: int) -> Channel:
        width, height = self.geometry.size
        data = memoryview(self._data)[self._pixels_offset :]
        if self._compression == _RAW:
            start = index * height * self._row_bytes
            decoder = "raw"
        else:
            # The length of every row of every channel comes first.
            lengths = np.frombuffer(
                data, ">u4" if self._is_large_document else ">u2", self._num_channels * height
            )
            start = lengths.nbytes + int(lengths[: index * height].sum())
            decoder = "packbits"
        gray = Image.frombytes("L", (self._row_bytes, height), data[start:], decoder, "L")
        samples = np.empty((height, width), _DTYPE_BY_BIT_DEPTH[self._bit_depth])
        for top, strip in strips(gray):
            rows = np.asarray(strip)
            values = unpack_samples(rows, 1, width) if self._bit_depth == 1 else rows.view(samples.dtype)
            samples[top : top + strip.height] = values
        return samples


def _read_int(file: InterruptibleFile, num_bytes: int) -> int:
    data = file.read(num_bytes)
    if len(data) < num_bytes:
        raise OSError("its header is truncated")
    return int.from_bytes(data)


def _read_resources(file: InterruptibleFile) -> dict[int, bytes]:
    """Reads the section of image resources, and returns them by id."""
    section_length = _read_int(file, 4)
    end = file.tell() + section_length
    resources = {}
    while file.tell() < end:
        file.read(len(b"8BIM"))
        resource_id = _read_int(file, 2)
        # A name with its length byte, and the data, are each padded to an even length.
        file.read(_read_int(file, 1) | 1)
        length = _read_int(file, 4)
        resources[resource_id] = file.read(length + length % 2)[:length]
    file.seek(end)
    return resources


def _is_blended_with_white(colors: Sequence[Channel], alpha: Channel) -> bool:
    """Returns whether half-transparent colors have white in them, as Photoshop writes and others do not."""
    height, width = alpha.shape
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    has_partial_alpha = False
    for top, bottom in row_ranges(width, height):
        transparency = 1 - alpha[top:bottom] / np.float32(opaque)
        darkest = np.min([color[top:bottom] for color in colors], axis=0) / np.float32(opaque)
        if (darkest < transparency - _ROUNDING_TOLERANCE).any():
            return False
        has_partial_alpha |= bool(((transparency > 0) & (transparency < 1)).any())
    return has_partial_alpha
