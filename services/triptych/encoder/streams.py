"""The places that a stream-hearing tower has for its streams' state."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from triptych.models.family import TowerStream


class StreamSlots:
    def __init__(self, count: int) -> None:
        self._count, self._free = count, list(range(count))
        self._room = asyncio.Semaphore(count)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[TowerStream]:
        """Waits for a place, in order of arrival."""
        async with self._room:
            slot = self._free.pop()
            try:
                yield TowerStream(slot)
            finally:
                self._free.append(slot)

    def counters(self) -> dict[str, int]:
        return {"open_streams": self._count - len(self._free)}
