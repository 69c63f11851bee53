"""The places that a stream-hearing tower has for its streams' state."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from triptych.models.towers.interface import TowerStreamState


class StreamSlots:
    def __init__(self, count: int) -> None:
        self._count, self._free = count, list(range(count))
        self._room, self._callers = asyncio.Semaphore(count), 0

    @asynccontextmanager
    async def open(self) -> AsyncIterator[TowerStreamState]:
        """Waits for a place, in order of arrival."""
        self._callers += 1
        try:
            async with self._room:
                slot = self._free.pop()
                try:
                    yield TowerStreamState(slot)
                finally:
                    self._free.append(slot)
        finally:
            self._callers -= 1

    def counters(self) -> dict[str, int]:
        held = self._count - len(self._free)
        return {"open_streams": held, "waiting_streams": self._callers - held}
