"""The jobs that parse a TIFF of several pages, in a subprocess. Each page is read as a picture of its own."""

import math
import struct
from collections.abc import Iterator, Sequence

from PIL import Image

from triptych.core.kv_cache_spec import cdiv
from triptych.core.limits import MAX_PAGE_PIXELS
from triptych.tokenizer.media.documents.pages import Page, check_num_pages, choose_pages
from triptych.tokenizer.media.imaging import decoder
from triptych.tokenizer.media.imaging.files import refusing_bad_image
from triptych.tokenizer.media.imaging.header import read_header
from triptych.tokenizer.media.imaging.tiff import read_tags
from triptych.tokenizer.media.workers import MediaError

_NEW_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101
_MAX_TAG_SECONDS = 2


def read(data: bytes, choice: str, max_pixels: int) -> Iterator[int | Page]:
    """Yields the number of pages, and then each chosen one."""
    offsets = _page_offsets(data, max_pixels)
    yield len(offsets)
    for index in choose_pages(choice, len(offsets)):
        header = read_header(_starting_at(data, offsets[index]), max_pixels)
        yield Page(index, _reduced_size(header.geometry.size), num_bytes=header.decode_bytes)


def render(data: bytes, indices: Sequence[int], max_pixels: int) -> Iterator[tuple[tuple[int, int], bytes]]:
    """Yields the size and the RGB bytes of some pages."""
    offsets = _page_offsets(data, max_pixels)
    for index in indices:
        page_data = _starting_at(data, offsets[index])
        header = read_header(page_data, max_pixels)
        try:
            image = decoder.decode(page_data, header)
        except MediaError as error:
            raise MediaError(f"page {index + 1}: {error}") from None
        image = image.resize(_reduced_size(header.geometry.size), Image.Resampling.LANCZOS)
        yield image.size, image.tobytes()


def _offset_field(data: bytes) -> tuple[int, str]:
    """Returns the place and the struct format of the header's offset of the first directory."""
    byte_order = "<" if data.startswith(b"II") else ">"
    is_big_tiff = b"+" in data[:4]
    return (8, f"{byte_order}Q") if is_big_tiff else (4, f"{byte_order}L")


def _starting_at(data: bytes, offset: int) -> bytes:
    """Returns a copy of a file whose first directory is the one at `offset`."""
    place, field_format = _offset_field(data)
    field = struct.pack(field_format, offset)
    return b"".join((data[:place], field, memoryview(data)[place + len(field) :]))


def _page_offsets(data: bytes, max_pixels: int) -> list[int]:
    """Returns the offset of each page's directory. Thumbnails and masks are not pages."""
    offsets: list[int] = []
    seen = set()
    with refusing_bad_image(data, max_pixels):
        place, field_format = _offset_field(data)
        [offset] = struct.unpack_from(field_format, data, place)
        while offset and offset not in seen:
            seen.add(offset)
            check_num_pages(cdiv(len(seen), 2))
            try:
                tags = read_tags(data, _MAX_TAG_SECONDS, offset)
            except OSError:
                raise MediaError(f"the document is damaged: page {len(offsets) + 1} cannot be read") from None
            if not tags.get(_NEW_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                offsets.append(offset)
            offset = tags.next
    check_num_pages(len(offsets))
    return offsets


def _reduced_size(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(math.sqrt(MAX_PAGE_PIXELS / math.prod(size)), 1)
    return max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)
