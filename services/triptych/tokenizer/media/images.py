"""A request's images: their headers, the limit on their pixels, their cache keys and their decoding."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from PIL import Image

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.errors import invalid
from triptych.core.limits import max_bytes_per_image
from triptych.core.settings import Settings
from triptych.models.processing import ImageAttachment, MediaLayout, ProcessorOptions
from triptych.telemetry.traces import span
from triptych.tokenizer.media.imaging import decoder, worker
from triptych.tokenizer.media.imaging.decoder import ImageSummary
from triptych.tokenizer.media.imaging.header import ImageHeader, read_header
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.sources import MediaSource, read_source
from triptych.tokenizer.media.workers import MediaError
from triptych.tokenizer.thread_pools import run_in_media_pool

_RESIZE_SECONDS_PER_PIXEL = 10e-9
_RESIZE_BYTES_PER_PIXEL = 8
"""Pillow stores an RGB pixel in 4 bytes, and resizing makes up to one more copy."""
_NORMALIZE_SECONDS_PER_BYTE = 3e-9
_NORMALIZE_COPIES = 3
"""How many times over an item's tensors exist while they are made."""


class ImageFile(ImageAttachment):
    """An image of a request, kept as the bytes of its file, since pixels are too large to wait in a queue.

    Only its header is read here. `check` reads the rest, and `decode` does so again on an encoder cache miss.
    """

    def __init__(self, data: bytes, param: str, keys: MediaKeys, max_pixels: int) -> None:
        self._data = data
        self._param = param
        self._keys = keys
        with _naming_param(param):
            self.header = read_header(data, max_pixels)
        self._summary = ImageSummary(self.header.geometry.size)
        self.width, self.height = self._summary.size

    def check(self) -> bool:
        """Refuses a damaged file. Returns whether its size or cache key differs from what the header gave."""
        check = worker.check if self.header.needs_subprocess else decoder.check
        from_header = self._summary
        with span("read image"), _naming_param(self._param):
            self._summary = check(self._data, self.header)
        self.width, self.height = self._summary.size
        return self._summary != from_header

    def cache_key(self, options: ProcessorOptions) -> str:
        if self._summary.corrections:
            options = {**options, "corrections": self._summary.corrections}
        return self._keys.key(self._data, options)

    def decode(self) -> Image.Image:
        with span("read image"), _naming_param(self._param):
            return _decode(self._data, self.header)

    def with_preprocess_costs(self, layout: MediaLayout) -> MediaLayout:
        """Returns the image's layout with estimates of each item's time and memory to preprocess."""
        header = self.header
        seconds = header.decode_seconds + header.num_pixels * _RESIZE_SECONDS_PER_PIXEL
        items = []
        for item in layout.items:
            num_bytes = header.num_pixels * _RESIZE_BYTES_PER_PIXEL + item.num_input_bytes * _NORMALIZE_COPIES
            num_bytes = min(num_bytes, max_bytes_per_image(header.max_pixels))
            item = replace(
                item,
                preprocess_seconds=seconds + item.num_input_bytes * _NORMALIZE_SECONDS_PER_BYTE,
                preprocess_bytes=max(header.decode_bytes, num_bytes),
            )
            items.append(item)
        return replace(layout, items=tuple(items))


class RequestImages:
    """The images of one request, whose pixels count against one limit."""

    def __init__(self, keys: MediaKeys, settings: Settings) -> None:
        self._keys = keys
        self._settings = settings
        self._files: dict[str, ImageFile] = {}
        self._num_pixels = 0

    def open(self, sources: Mapping[str, MediaSource]) -> dict[str, ImageFile]:
        """Reads the header of each source that is not open yet. Returns the files by path in the request."""
        limit = self._settings.request_pixel_limit
        for param, source in sources.items():
            if param in self._files:
                continue
            raise_if_cancelled()
            image = ImageFile(read_source(source, param), param, self._keys, self._settings.max_image_pixels)
            self._num_pixels += image.header.num_pixels
            if self._num_pixels > limit:
                problem = f"the request's pictures have more than {limit / 10**6:g} megapixels in all"
                raise invalid(param, f"{problem} (--max-request-pixels)")
            self._files[param] = image
        return self._files

    async def check(self) -> bool:
        """Runs `ImageFile.check` on each open image, as a job of its own. Returns whether any changed."""
        has_changed = False
        for image in self._files.values():
            header = image.header
            has_changed |= await run_in_media_pool(
                image.check, seconds=header.decode_seconds, num_bytes=header.decode_bytes
            )
        return has_changed


def decode_image(data: bytes, param: str, max_pixels: int) -> Image.Image:
    """Returns a file's RGB pixels. Refuses, naming the request's field `param`, a bad or oversized image."""
    with _naming_param(param):
        return _decode(data, read_header(data, max_pixels))


def _decode(data: bytes, header: ImageHeader) -> Image.Image:
    decode = worker.decode if header.needs_subprocess else decoder.decode
    image = decode(data, header)
    raise_if_cancelled()
    return image


@contextlib.contextmanager
def _naming_param(param: str) -> Iterator[None]:
    """Turns a `MediaError` in the block into a refusal of the request's field `param`."""
    try:
        yield
    except MediaError as error:
        raise invalid(param, str(error)) from None
