"""A request's document: its chosen pages, read only as far as a context could hold them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from triptych.core.errors import invalid
from triptych.core.limits import max_bytes_per_image
from triptych.core.sizes import MIB
from triptych.tokenizer.media.documents.pages import Page, choose_pages
from triptych.tokenizer.media.imaging.tiff import SIGNATURES as TIFF_SIGNATURES
from triptych.tokenizer.media.rasters import RasterCaches, RasterFile, RasterJob
from triptych.tokenizer.media.workers import Limits

_PDF_HEADER_BYTES = 1024
"""Viewers find a PDF's signature after this much of anything else."""
_START_SECONDS = 0.35
_SECONDS_PER_PAGE = 0.1
_READ_CPU_SECONDS = 60
_RENDER_CPU_SECONDS_PER_PAGE = 10
_MAX_CPU_SECONDS = 600
_READ_BYTES = 448 * MIB
_RENDER_BYTES = 1024 * MIB
"""Enough for a page that is scanned in color at 1,200 dpi."""


class DocumentFile(RasterFile):
    """A PDF or a TIFF of a request, kept as the bytes of its file.

    `count_tokens` gives the least tokens that a page with some text takes. Pages are read until they have
    `max_tokens`.
    """

    kind = "page"
    raster_step = "render pages"

    def __init__(
        self,
        data: bytes,
        param: str,
        caches: RasterCaches,
        *,
        choice: str,
        with_text: bool,
        count_tokens: Callable[[str], int],
        max_tokens: int,
        max_pixels: int,
    ) -> None:
        super().__init__(data, param, caches)
        self._choice = choice
        self._with_text = with_text
        self._count_tokens = count_tokens
        self._max_tokens = max_tokens
        self._max_pixels = max_pixels
        self._is_tiff = data.startswith(TIFF_SIGNATURES)
        if not self._is_tiff and b"%PDF-" not in data[:_PDF_HEADER_BYTES]:
            raise invalid(
                param, "the file is not a PDF or a TIFF; send text as text, and a picture as an image"
            )
        self._module = f"{__package__}.{'tiff' if self._is_tiff else 'pdf'}"
        self._options = (max_pixels,) if self._is_tiff else ()
        self.num_pages = 0
        self.chosen: Sequence[int] = ()
        """The indices of the pages that the request asks for."""
        self.pages: Sequence[Page] = ()
        """The first of those pages, or all if they may fit."""
        self.text_tokens: Sequence[int] = ()
        """What `count_tokens` gave for each of `pages`."""

    def open_cost(self) -> tuple[float, int]:
        if self.caches.parsed.get(self._cache_key):
            return 0, 0
        return _START_SECONDS, _READ_BYTES + 3 * len(self.data)

    def open(self) -> None:
        if self.pages:
            return
        contents = self.caches.parsed.get(self._cache_key) or self._read()
        self.num_pages, self.pages, self.text_tokens = contents
        self.chosen = choose_pages(self._choice, self.num_pages)
        num_bytes = sum(4 * len(page.text) + 512 for page in self.pages) + 4 * len(self._choice)
        self.caches.parsed.put(self._cache_key, contents, num_bytes)

    @property
    def _cache_key(self) -> tuple[bytes, str, bool]:
        return self.file_hash, self._choice, self._with_text

    def _read(self) -> tuple[int, list[Page], list[int]]:
        """Returns the document's number of pages, those that were read, and their texts' tokens."""
        limits = Limits("document", _READ_CPU_SECONDS, _READ_BYTES + 3 * len(self.data))
        job = self.run_step("read document", f"{self._module}:read", (self._choice, *self._options), limits)
        pages = []
        text_tokens = []
        num_free_tokens = self._max_tokens
        with closing(job) as results:
            num_pages = next(results)
            for page in results:
                pages.append(page if self._with_text else replace(page, text=""))
                text_tokens.append(self._count_tokens(pages[-1].text))
                num_free_tokens -= text_tokens[-1]
                if num_free_tokens <= 0:
                    break
        return num_pages, pages, text_tokens

    def raster_job(self, indices: Sequence[int]) -> RasterJob:
        num_bytes = _RENDER_BYTES
        if self._is_tiff:
            num_bytes = max(page.num_bytes for page in self.pages) + _READ_BYTES // 2
        num_bytes = min(num_bytes + 2 * len(self.data), max_bytes_per_image(self._max_pixels))
        cpu_seconds = min(
            _READ_CPU_SECONDS / 2 + _RENDER_CPU_SECONDS_PER_PAGE * len(indices), _MAX_CPU_SECONDS
        )
        return RasterJob(
            function=f"{self._module}:render",
            arguments=(indices, *self._options),
            seconds=_START_SECONDS + _SECONDS_PER_PAGE * len(indices),
            limits=Limits("document", cpu_seconds, num_bytes),
        )
