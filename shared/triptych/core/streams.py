"""Several asynchronous streams as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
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
