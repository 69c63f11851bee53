"""Runs several async generators concurrently, and combines their outputs into one stream."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Opens a `TaskGroup` that raises its first error itself, not in an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def merge(streams: Sequence[AsyncGenerator[T]]) -> AsyncGenerator[T]:
    """Yields the values of all the streams in order of arrival.

    No stream is read far ahead of the consumer. If one fails, or the result is closed, all are closed.
    """
    return streams[0] if len(streams) == 1 else _merge(streams)


async def _merge(streams: Sequence[AsyncGenerator[T]]) -> AsyncGenerator[T]:
    # An entry is a value wrapped in a tuple, a stream's exception, or None for the end of a stream.
    queue: asyncio.Queue[tuple[T] | Exception | None] = asyncio.Queue(maxsize=len(streams))

    async def read_stream(stream: AsyncGenerator[T]) -> None:
        try:
            async with aclosing(stream):
                async for value in stream:
                    await queue.put((value,))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    readers = [asyncio.create_task(read_stream(stream)) for stream in streams]
    num_unfinished = len(readers)
    try:
        while num_unfinished:
            entry = await queue.get()
            if entry is None:
                num_unfinished -= 1
            elif isinstance(entry, Exception):
                raise entry
            else:
                yield entry[0]
    finally:
        for reader in readers:
            reader.cancel()


@dataclass(frozen=True)
class _BufferedStream(Generic[T]):
    """A stream that `chain_concurrently` has started: its reading task, and its unread values."""

    reader: asyncio.Task[None]
    buffer: deque[T]


async def chain_concurrently(
    streams: AsyncIterator[AsyncGenerator[T]], max_concurrency: Callable[[], int]
) -> AsyncGenerator[T]:
    """Yields all the values of the first stream, then those of the second, and so on.

    Up to `max_concurrency()` streams run at once, and the later ones' values are buffered. A failure of any
    stream is raised at once, ahead of buffered values.
    """
    started: deque[_BufferedStream[T]] = deque()
    errors: list[BaseException] = []
    state_changed = asyncio.Event()
    stream_removed = asyncio.Event()

    def on_task_done(task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            errors.append(error)
        state_changed.set()

    def start_task(coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        task.add_done_callback(on_task_done)
        return task

    async def read_stream(stream: AsyncGenerator[T], buffer: deque[T]) -> None:
        async with aclosing(stream):
            async for value in stream:
                buffer.append(value)
                state_changed.set()

    async def start_streams() -> None:
        async for stream in streams:
            while len(started) >= max_concurrency():
                stream_removed.clear()
                await stream_removed.wait()
            buffer: deque[T] = deque()
            reader = start_task(read_stream(stream, buffer))
            started.append(_BufferedStream(reader, buffer))

    starter = start_task(start_streams())
    try:
        while started or not starter.done():
            if errors:
                raise errors[0]
            if started and started[0].buffer:
                yield started[0].buffer.popleft()
            elif started and started[0].reader.done():
                finished = started.popleft()
                finished.reader.result()
                stream_removed.set()
            else:
                state_changed.clear()
                await state_changed.wait()
        starter.result()
    finally:
        starter.cancel()
        for unfinished in started:
            unfinished.reader.cancel()


class SharedConcurrencyLimit:
    """A concurrency limit, divided evenly among the `chain_concurrently` calls that are using it."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._num_users = 0

    @contextmanager
    def join(self) -> Iterator[Callable[[], int]]:
        """Adds a user for the length of the block, and gives its `max_concurrency` function (at least 1)."""
        self._num_users += 1
        try:
            yield lambda: max(self._total // self._num_users, 1)
        finally:
            self._num_users -= 1
