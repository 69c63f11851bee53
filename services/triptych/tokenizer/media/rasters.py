"""The frames of a video and the pages of a document, as images that a subprocess makes when they are needed.

A raster's cache key hashes its pixels, so equal frames or pages are encoded once, whatever file they are in.
The hash is remembered under the file's own, so a file that comes again is not parsed at all.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from prometheus_client import Counter, Histogram

from triptych.core.errors import invalid
from triptych.core.limits import PARSED_MEDIA_CACHE_BYTES, RASTER_CACHE_BYTES
from triptych.core.lru_cache import LRUCache
from triptych.models.processing import ImageAttachment, MediaItem, MediaLayout, ProcessorOptions
from triptych.telemetry.metrics import LATENCY_BUCKETS
from triptych.telemetry.traces import span
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.workers import Limits, MediaError, WorkerFailure, run_job
from triptych.tokenizer.thread_pools import run_in_media_pool

_ENTRY_BYTES = 512
"""About the memory of a cache entry's key and of the objects around its value."""
_PREPROCESS_SECONDS = 0.05
_PREPROCESS_BYTES_PER_PIXEL = 16
_PREPROCESS_COPIES = 3

_RASTERS = Counter("triptych_media_rasters", "Video frames decoded and pages rendered.", ["kind"])
_WORKER_SECONDS = Histogram(
    "triptych_media_worker_seconds", "A subprocess's work on a file.", ["step"], buckets=LATENCY_BUCKETS
)
_WORKER_FAILURES = Counter(
    "triptych_media_worker_failures", "Subprocesses that crashed or reached a limit.", ["step"]
)


class RasterCaches:
    """What a tokenizer remembers of videos and documents."""

    def __init__(self) -> None:
        self.parsed: LRUCache[Any] = LRUCache(PARSED_MEDIA_CACHE_BYTES, _ENTRY_BYTES)
        """By a file's hash: its track or its pages' texts, and the hash of each raster that has been made."""
        self.pixels: LRUCache[bytes] = LRUCache(RASTER_CACHE_BYTES, _ENTRY_BYTES)
        """By their hash, the pixels that were made last, which an encoder is about to ask for."""


@dataclass(frozen=True)
class RasterJob:
    """A call that yields the size and the RGB bytes of each of some rasters, and what it should cost."""

    function: str
    arguments: tuple[Any, ...]
    seconds: float
    limits: Limits


class RasterFile(ABC):
    """A request's file whose frames or pages are rasters. Errors name the request's field `param`."""

    kind: str
    """What the metrics call one of its rasters."""
    raster_step: str
    """The name of the span in which they are made."""

    def __init__(self, data: bytes, param: str, caches: RasterCaches) -> None:
        self.data = data
        self.param = param
        self.caches = caches
        self.file_hash = hashlib.sha256(data).digest()
        self.selected: Sequence[int] = ()
        """The rasters in the prompt that was built last, by index."""
        self._pixel_hashes: dict[int, bytes] = {}

    @abstractmethod
    def open(self) -> None:
        """Finds out all that a prompt's layout needs. Calling it again does nothing."""

    @abstractmethod
    def open_cost(self) -> tuple[float, int]:
        """Estimates the CPU seconds and the bytes that `open` takes."""

    @abstractmethod
    def raster_job(self, indices: Sequence[int]) -> RasterJob:
        """Describes the making of some rasters, whose indices rise."""

    def pixel_hash(self, index: int) -> bytes:
        """Returns the hash of a raster's size and pixels, or nothing if it has not been made yet."""
        if index not in self._pixel_hashes and (known := self.caches.parsed.get((self.file_hash, index))):
            self._pixel_hashes[index] = known
        return self._pixel_hashes.get(index, b"")

    def hash_selected(self) -> bool:
        """Makes each selected raster whose hash is unknown. Returns whether there was any."""
        indices = self._unhashed()
        if indices:
            for _ in self.make_rasters(indices):
                pass
        return bool(indices)

    async def check(self) -> bool:
        """Runs `hash_selected` as a job of the media pool, if there is anything to do."""
        if not (indices := self._unhashed()):
            return False
        job = self.raster_job(indices)
        return await run_in_media_pool(
            self.hash_selected, seconds=job.seconds, num_bytes=job.limits.num_bytes
        )

    def make_rasters(self, indices: Sequence[int]) -> Generator[bytes]:
        """Yields some rasters' pixels, and caches them and their hashes."""
        job = self.raster_job(indices)
        with closing(self.run_step(self.raster_step, job.function, job.arguments, job.limits)) as results:
            for index, (size, pixels) in zip(indices, results, strict=True):
                _RASTERS.labels(self.kind).inc()
                digest = hashlib.sha256(repr(size).encode())
                digest.update(pixels)
                pixel_hash = digest.digest()
                if self._pixel_hashes.setdefault(index, pixel_hash) != pixel_hash:
                    raise invalid(
                        self.param, f"the file is damaged: a {self.kind} differs each time it is read"
                    )
                self.caches.parsed.put((self.file_hash, index), pixel_hash)
                self.caches.pixels.put(pixel_hash, pixels, len(pixels))
                yield pixels

    def run_step(
        self, step: str, function: str, arguments: tuple[Any, ...], limits: Limits
    ) -> Generator[Any]:
        """Runs a job on the file's bytes and `arguments`, with the span and the metrics of `step`."""
        try:
            with span(step), _WORKER_SECONDS.labels(step).time():
                yield from run_job(function, (self.data, *arguments), limits)
        except MediaError as error:
            if isinstance(error, WorkerFailure):
                _WORKER_FAILURES.labels(step).inc()
            raise invalid(self.param, str(error)) from None

    def _unhashed(self) -> list[int]:
        return sorted({index for index in self.selected if not self.pixel_hash(index)})


class Raster(ImageAttachment):
    """One frame or page. Until `RasterFile.hash_selected` has run, its cache key is only a stand-in."""

    def __init__(self, file: RasterFile, index: int, size: tuple[int, int], keys: MediaKeys) -> None:
        self.file = file
        self.index = index
        self.width, self.height = size
        self._keys = keys

    def cache_key(self, options: ProcessorOptions) -> str:
        return self._keys.key(self.file.pixel_hash(self.index), {**options, "is_raster": True})

    def decode(self) -> Image.Image:
        pixels = self._cached_pixels()
        if pixels is None:
            [pixels] = self.file.make_rasters([self.index])
        return Image.frombytes("RGB", (self.width, self.height), pixels)

    def with_costs(self, item: MediaItem) -> MediaItem:
        """Adds what this raster costs to the estimates of an item that is made of it."""
        seconds = _PREPROCESS_SECONDS
        num_bytes = self.width * self.height * _PREPROCESS_BYTES_PER_PIXEL
        if self._cached_pixels() is None:
            job = self.file.raster_job([self.index])
            seconds += job.seconds
            num_bytes += job.limits.num_bytes
        return replace(
            item,
            preprocess_seconds=item.preprocess_seconds + seconds,
            preprocess_bytes=max(
                item.preprocess_bytes, num_bytes + item.num_input_bytes * _PREPROCESS_COPIES
            ),
        )

    def with_preprocess_costs(self, layout: MediaLayout) -> MediaLayout:
        """Returns the layout of this raster alone, with each item's estimates."""
        return replace(layout, items=tuple(map(self.with_costs, layout.items)))

    def _cached_pixels(self) -> bytes | None:
        return self.file.caches.pixels.get(self.file.pixel_hash(self.index))
