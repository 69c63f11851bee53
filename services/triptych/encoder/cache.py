"""Embeddings by key, bounded in bytes. Equal requests in flight share one computation."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from triptych.core.raw_tensor import RawTensor
from triptych.encoder.disk import DiskCache

MAX_INPUTS = 8
"""Inputs held at once. Further callers wait, and are not yet asked to preprocess."""

FetchInput = Callable[[], Awaitable[RawTensor]]


@dataclass
class _Flight:
    callers: int = 0
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)
    computation: asyncio.Task[RawTensor] | None = None


class EncoderCache:
    def __init__(
        self,
        max_bytes: int,
        compute: Callable[[RawTensor], Awaitable[RawTensor]],
        disk: DiskCache | None = None,
    ) -> None:
        self._max_bytes, self._compute, self._disk = max_bytes, compute, disk
        self._entries: OrderedDict[str, RawTensor] = OrderedDict()
        self._flights: dict[str, _Flight] = {}
        self._input_slots = asyncio.Semaphore(MAX_INPUTS)
        self._bytes = self._hits = self._disk_hits = self._misses = 0

    async def get_or_compute(self, key: str, fetch_input: FetchInput) -> tuple[RawTensor, bool]:
        """The embeddings, and whether they were cached. The work stops when its last caller leaves."""
        if key in self._entries:
            self._hits += 1
            self._entries.move_to_end(key)
            return self._entries[key], True
        flight = self._flights.setdefault(key, _Flight())
        flight.callers += 1
        try:
            # One caller brings the input. If it leaves before it has, the next is asked.
            async with flight.fetching:
                if not flight.computation and self._disk and (stored := await self._disk.get(key)):
                    self._disk_hits += 1
                    self._keep(key, stored)
                    return stored, True
                self._misses += 1
                flight.computation = flight.computation or await self._start(key, fetch_input)
            return await asyncio.shield(flight.computation), False
        finally:
            flight.callers -= 1
            if not flight.callers:
                del self._flights[key]
                if flight.computation:
                    flight.computation.cancel()

    def counters(self) -> dict[str, int]:
        return {
            "cache_bytes": self._bytes,
            "cache_hits": self._hits,
            "disk_hits": self._disk_hits,
            "misses": self._misses,
            "items_in_flight": len(self._flights),
        }

    async def _start(self, key: str, fetch_input: FetchInput) -> asyncio.Task[RawTensor]:
        await self._input_slots.acquire()
        try:
            computation = asyncio.create_task(self._compute_and_keep(key, await fetch_input()))
        except BaseException:
            self._input_slots.release()
            raise
        computation.add_done_callback(lambda _: self._input_slots.release())
        return computation

    async def _compute_and_keep(self, key: str, tiles: RawTensor) -> RawTensor:
        embeddings = await self._compute(tiles)
        self._keep(key, embeddings)
        if self._disk:
            self._disk.put(key, embeddings)
        return embeddings

    def _keep(self, key: str, embeddings: RawTensor) -> None:
        if len(embeddings.data) <= self._max_bytes and key not in self._entries:
            self._entries[key] = embeddings
            self._bytes += len(embeddings.data)
            while self._bytes > self._max_bytes:
                self._bytes -= len(self._entries.popitem(last=False)[1].data)
