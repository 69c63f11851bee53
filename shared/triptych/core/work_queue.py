"""A queue of blocking work in which neither a burst nor a long wait keeps a caller from its turn."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")


class WorkQueue:
    """Slots for blocking work, each with a thread, which go in turn to the newest and the oldest waiter.

    So a newcomer does not wait for a burst that came before it, and nobody starves.
    """

    def __init__(self, num_slots: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(num_slots, name)
        self._num_free_slots = num_slots
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._newest_is_next = True
        self._key_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def slot(self, key: object) -> AsyncIterator[None]:
        """Holds a slot. Callers with equal keys, such as a request's choices, queue one at a time."""
        key_lock = self._key_locks.setdefault(key, asyncio.Lock())
        async with key_lock:
            await self._acquire()
            try:
                yield
            finally:
                self._release()

    async def run_in_thread(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls `function(*args)` on the thread of a slot that the caller holds."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *args)

    async def _acquire(self) -> None:
        if self._num_free_slots:
            self._num_free_slots -= 1
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self._release()
            elif waiter in self._waiters:
                self._waiters.remove(waiter)
            raise

    def _release(self) -> None:
        while self._waiters:
            waiter = self._waiters.pop() if self._newest_is_next else self._waiters.popleft()
            if not waiter.cancelled():
                self._newest_is_next = not self._newest_is_next
                waiter.set_result(None)
                return
        self._num_free_slots += 1
