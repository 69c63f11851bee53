"""Reads and repairs the chunks of a PNG file, where Pillow is too strict, too costly or wrong."""

import zlib
from collections.abc import Iterator

from PIL import Image

from triptych.tokenizer.media.imaging.files import PNG_SIGNATURE, ImageError

_BIT_DEPTH_OFFSET = 24
_CHUNK_OVERHEAD = 12
"""The bytes of a chunk's length, type and checksum."""
_MAX_CHUNKS = 200_000


def read_chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yields each chunk's type, and the whole chunk with its length, type and checksum."""
    view = memoryview(png)
    start = len(PNG_SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        end = start + _CHUNK_OVERHEAD + int.from_bytes(view[start : start + 4])
        chunk = view[start:end]
        if len(chunk) < _CHUNK_OVERHEAD:
            return
        chunk_type = bytes(chunk[4:8])
        yield chunk_type, chunk
        # Padding after the last chunk reads as chunks whose types are not letters.
        if chunk_type == b"IEND" or not any(chunk_type):
            return
        start = end
    raise ImageError(f"the PNG file has more than {_MAX_CHUNKS} chunks")


def drop_suspect_chunks(png: bytes) -> bytes:
    """Returns a PNG without its text chunks, and without the optional chunks whose checksums are wrong."""
    kept: list[bytes | memoryview] = [PNG_SIGNATURE]
    for chunk_type, chunk in read_chunks(png):
        is_critical = chunk_type[:1].isupper()
        is_text = chunk_type.endswith(b"Xt")
        if is_critical or (not is_text and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])):
            kept.append(chunk)
    return b"".join(kept)


def scale_transparent_color(image: Image.Image, png: bytes) -> None:
    """Scales a loaded PNG's transparent color to 8 bits, as Pillow has done only for the pixels."""
    bit_depth = png[_BIT_DEPTH_OFFSET]
    if image.mode == "L" and image.info["transparency"] < 2**bit_depth:
        image.info["transparency"] *= 255 // (2**bit_depth - 1)
    elif image.mode == "RGB" and bit_depth == 16:
        image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])
