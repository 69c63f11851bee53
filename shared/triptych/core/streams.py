"""Several asynchronous streams as one."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import TypeVar

Item = TypeVar("Item")


def merge(streams: Sequence[AsyncGenerator[Item]]) -> AsyncGenerator[Item]:
    """Items as they come. None is read far ahead, and a failure or closing the result closes them all."""
    return streams[0] if len(streams) == 1 else _merge(streams)


async def _merge(streams: Sequence[AsyncGenerator[Item]]) -> AsyncGenerator[Item]:
    arrivals: asyncio.Queue[tuple[Item] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(stream: AsyncGenerator[Item]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await arrivals.put((item,))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in pumps:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival[0]
    finally:
        for each in pumps:
            each.cancel()


async def in_order(
    streams: AsyncIterator[AsyncGenerator[Item]], width: Callable[[], int]
) -> AsyncGenerator[Item]:
    """Each stream's items in turn, while up to `width()` streams run. Any failure comes at once."""
    started: deque[tuple[asyncio.Task[None], deque[Item]]] = deque()
    news, room = asyncio.Event(), asyncio.Event()
    failures: list[BaseException] = []

    def start(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def report(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (failure := task.exception()):
                failures.append(failure)
            news.set()

        task = asyncio.create_task(work)
        task.add_done_callback(report)
        return task

    async def pump(stream: AsyncGenerator[Item], items: deque[Item]) -> None:
        async with aclosing(stream):
            async for item in stream:
                items.append(item)
                news.set()

    async def feed() -> None:
        async for stream in streams:
            while len(started) >= width():
                room.clear()
                await room.wait()
            items: deque[Item] = deque()
            started.append((start(pump(stream, items)), items))

    feeder = start(feed())
    try:
        while started or not feeder.done():
            if failures:
                raise failures[0]
            if started and started[0][1]:
                yield started[0][1].popleft()
            elif started and started[0][0].done():
                started.popleft()[0].result()
                room.set()
            else:
                news.clear()
                await news.wait()
        feeder.result()
    finally:
        for task in (feeder, *(task for task, _ in started)):
            task.cancel()


class SharedConcurrencyLimit:
    """A width for `in_order` that its users divide among them. Each gets at least one."""

    def __init__(self, total: int) -> None:
        self._total, self._users = total, 0

    @contextmanager
    def share(self) -> Iterator[Callable[[], int]]:
        self._users += 1
        try:
            yield lambda: max(self._total // self._users, 1)
        finally:
            self._users -= 1
