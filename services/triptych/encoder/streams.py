"""Gives each open audio stream its own part of a streaming tower's KV cache."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from triptych.models.towers.interface import StreamingTower, TowerStreamState


class StreamPool:
    """The streams of one streaming tower. Up to `max_streams` are open at once, and further ones wait."""

    def __init__(self, tower: StreamingTower, max_streams: int) -> None:
        self.tower = tower
        self._max_streams = max_streams
        self._free_cache_indices = list(range(max_streams))
        self._semaphore = asyncio.Semaphore(max_streams)
        # The streams that are open or waiting.
        self._num_streams = 0

    @asynccontextmanager
    async def open_stream(self) -> AsyncIterator[TowerStreamState]:
        """Waits for a free part of the KV cache, in order of arrival, and yields a new stream's state."""
        self._num_streams += 1
        try:
            async with self._semaphore:
                cache_index = self._free_cache_indices.pop()
                try:
                    yield TowerStreamState(cache_index)
                finally:
                    self._free_cache_indices.append(cache_index)
        finally:
            self._num_streams -= 1

    def counters(self) -> dict[str, int]:
        """The pool's status counters."""
        num_open = self._max_streams - len(self._free_cache_indices)
        return {"open_streams": num_open, "waiting_streams": self._num_streams - num_open}
