"""The encoder cache: the embeddings of recent items (images, audio windows), so that each is encoded once.

A request names its item by a key, which the tokenizer hashes from the media and the processor's settings.
`EncoderCache.get_or_compute` looks for that key in this order:

1. In memory, in an LRU cache that is bounded in bytes.
2. Among the items that are being encoded right now. The request then waits for the same result.
3. On disk, if `--encoder-cache-dir` is set.

Only if all three fail is the request asked for its inputs (pixels or audio features), which are then encoded
and stored. So on a hit the tokenizer never preprocesses the media.

Everything here runs on the event loop's thread.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from triptych.core.lru_cache import LRUCache
from triptych.core.raw_tensor import RawTensor
from triptych.core.request_ids import request_id
from triptych.encoder.disk_cache import DiskCache
from triptych.encoder.input_budget import InputBudget

_TEXT_ENTRY_BYTES = 800
"""The Python objects of an entry, which for a text may be far larger than its result."""

FetchInputs = Callable[[], Awaitable[Mapping[str, RawTensor]]]
"""A function that asks a request's client for the item's input tensors, and returns them by name."""

Encode = Callable[[Mapping[str, RawTensor], float], Awaitable[RawTensor]]
"""A function from an item's input tensors and virtual finish time to its [num_tokens, width] embeddings."""


@dataclass
class _InFlightItem:
    """An item that is not in the memory cache, and that at least one request is waiting for."""

    num_requests: int = 0
    """The number of requests that are waiting for the item."""
    fetch_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by the one request that is reading the item from disk or fetching its inputs."""
    encode_task: asyncio.Task[RawTensor] | None = None
    """The task that encodes the item for all its requests. None until the inputs have arrived."""


class EncoderCache:
    """An LRU cache of embeddings by key, in which concurrent requests for one key share one computation."""

    def __init__(
        self, max_bytes: int, input_budget: InputBudget, disk_cache: DiskCache | None = None
    ) -> None:
        self._input_budget = input_budget
        self._disk_cache = disk_cache
        self._embeddings: LRUCache[RawTensor] = LRUCache(max_bytes)
        self._in_flight: dict[str, _InFlightItem] = {}
        self._num_memory_hits = 0
        self._num_disk_hits = 0
        self._num_misses = 0

    async def get_or_compute(
        self, key: str, num_input_bytes: int, fetch_inputs: FetchInputs, encode: Encode
    ) -> tuple[RawTensor, bool]:
        """Returns an item's [num_tokens, width] embeddings, and whether they came from memory or disk.

        Cancelling this call stops the item's encoding only if no other request is waiting for it.
        """
        if cached := self.get(key):
            return cached, True

        item = self._in_flight.setdefault(key, _InFlightItem())
        item.num_requests += 1
        try:
            # If the request that holds the lock fails or is cancelled, the next is asked for the inputs.
            async with item.fetch_lock:
                if item.encode_task is None:
                    embeddings = await self._load_from_disk(key)
                    if embeddings is not None:
                        self._num_disk_hits += 1
                        return embeddings, True
                self._num_misses += 1
                if item.encode_task is None:
                    item.encode_task = await self._start_encoding(key, num_input_bytes, fetch_inputs, encode)
            # Without the shield, cancelling this request would cancel the task for the others too.
            return await asyncio.shield(item.encode_task), False
        finally:
            item.num_requests -= 1
            if item.num_requests == 0:
                del self._in_flight[key]
                if item.encode_task is not None:
                    item.encode_task.cancel()

    def get(self, key: str) -> RawTensor | None:
        """Returns an item's embeddings if they are in memory."""
        embeddings = self._embeddings.get(key)
        if embeddings is not None:
            self._num_memory_hits += 1
        return embeddings

    def is_in_flight(self, key: str) -> bool:
        return key in self._in_flight

    def put_text(self, key: str, result: RawTensor) -> None:
        """Records the miss of a text, and stores its result in memory. A file for each would be too many."""
        self._num_misses += 1
        self._embeddings.put(key, result, len(result.data) + _TEXT_ENTRY_BYTES)

    def counters(self) -> dict[str, int]:
        """The cache's status counters. A request that shares another's computation counts as a miss."""
        return {
            "cache_bytes": self._embeddings.size,
            "cache_hits": self._num_memory_hits,
            "disk_hits": self._num_disk_hits,
            "misses": self._num_misses,
            "items_in_flight": len(self._in_flight),
        }

    async def _load_from_disk(self, key: str) -> RawTensor | None:
        """Returns an item's embeddings if the disk cache has them, and also stores them in memory."""
        if self._disk_cache is None:
            return None
        embeddings = await self._disk_cache.get(key)
        if embeddings is not None:
            self._embeddings.put(key, embeddings, len(embeddings.data))
        return embeddings

    async def _start_encoding(
        self, key: str, num_input_bytes: int, fetch_inputs: FetchInputs, encode: Encode
    ) -> asyncio.Task[RawTensor]:
        """Waits for room for an item's inputs, fetches them, and starts the task that encodes them."""
        reservation = await self._input_budget.reserve(request_id.get(), num_input_bytes)
        try:
            inputs = await fetch_inputs()
        except BaseException:
            self._input_budget.release(reservation, was_encoded=False)
            raise

        def release(task: asyncio.Task[RawTensor]) -> None:
            self._input_budget.release(reservation, was_encoded=not task.cancelled())

        task = asyncio.create_task(self._encode_and_store(key, inputs, encode, reservation.finish_time))
        # A callback runs even if the task is cancelled before it starts, which a `finally` in it would not.
        task.add_done_callback(release)
        return task

    async def _encode_and_store(
        self, key: str, inputs: Mapping[str, RawTensor], encode: Encode, finish_time: float
    ) -> RawTensor:
        """Encodes an item, and stores its embeddings in memory and on disk. A failure stores nothing."""
        embeddings = await encode(inputs, finish_time)
        self._embeddings.put(key, embeddings, len(embeddings.data))
        if self._disk_cache is not None:
            self._disk_cache.put(key, embeddings)
        return embeddings
