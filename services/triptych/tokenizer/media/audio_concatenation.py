"""Finds the separate files within an audio file that was made by joining them."""

import os
from collections.abc import Generator
from typing import IO

_ID3_HEADER_BYTES = 10
_OGG_HEADER_BYTES = 27
_OGG_MAX_LACING_VALUES = 255
_OGG_BEGINS_STREAM_FLAG = 2
_MAX_CONCATENATED_FILES = 10_000


class FileSlice:
    """A byte range of a file, as a read-only file. It has no name, so decoders go by its contents."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file = file
        self._start = start
        self._size = end - start
        self._position = 0

    def read(self, size: int) -> bytes:
        self._file.seek(self._start + self._position)
        num_bytes = max(min(size, self._size - self._position), 0)
        data = self._file.read(num_bytes)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = min(max(origins[whence] + offset, 0), 2 * self._size)
        return self._position

    def tell(self) -> int:
        return self._position


def split_concatenated(file: IO[bytes]) -> Generator[None, None, list[FileSlice]]:
    """Splits Ogg files that were joined, and skips an ID3 tag that was put before another container.

    It yields after each Ogg page, of which there can be millions, and returns the slices.
    """
    size = file.seek(0, os.SEEK_END)
    starts = [_container_start(file, size)]
    position = 0
    previous_begins_stream = True
    while True:
        page = FileSlice(file, position, size).read(_OGG_HEADER_BYTES + _OGG_MAX_LACING_VALUES)
        if not page.startswith(b"OggS") or len(page) <= _OGG_HEADER_BYTES:
            break
        # A file opens with the first page of each of its streams.
        begins_stream = bool(page[5] & _OGG_BEGINS_STREAM_FLAG)
        if begins_stream and not previous_begins_stream and len(starts) < _MAX_CONCATENATED_FILES:
            starts.append(position)
        previous_begins_stream = begins_stream
        # The header ends with the number of lacing values, which add up to the length of the page's body.
        num_lacing_values = page[_OGG_HEADER_BYTES - 1]
        body_bytes = sum(page[_OGG_HEADER_BYTES : _OGG_HEADER_BYTES + num_lacing_values])
        position += _OGG_HEADER_BYTES + num_lacing_values + body_bytes
        yield None
    ends = [*starts[1:], size]
    return [FileSlice(file, start, end) for start, end in zip(starts, ends, strict=True)]


def _container_start(file: IO[bytes], size: int) -> int:
    """Returns the offset after an ID3 tag that precedes a WAV, AIFF or Ogg file, or else 0."""
    header = FileSlice(file, 0, size).read(_ID3_HEADER_BYTES)
    if not header.startswith(b"ID3"):
        return 0
    # The header's last four bytes give the tag's length, seven bits in each.
    tag_bytes = sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
    tag_end = _ID3_HEADER_BYTES + tag_bytes
    signature = FileSlice(file, tag_end, size).read(4)
    return tag_end if signature in (b"RIFF", b"FORM", b"OggS") else 0
