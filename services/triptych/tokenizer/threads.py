"""Work that would hold up the event loop. Media has threads of its own, so text never queues behind it."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

from triptych.core.machine import usable_cores
from triptych.telemetry.traces import span

Result = TypeVar("Result")

_TEXT = ThreadPoolExecutor(min(usable_cores() + 2, 16), "text")
# Their number also bounds the memory that decoded pictures take.
_MEDIA = ThreadPoolExecutor(min(usable_cores() + 1, 4), "media")


async def run_in_text_pool(name: str, work: Callable[..., Result], *arguments: Any) -> Result:
    return await _run(_TEXT, name, work, arguments)


async def run_in_media_pool(name: str | None, work: Callable[..., Result], *arguments: Any) -> Result:
    """Without a name there is no span, for work that a request repeats without end."""
    return await _run(_MEDIA, name, work, arguments)


async def _run(
    threads: Executor, name: str | None, work: Callable[..., Result], arguments: tuple[Any, ...]
) -> Result:
    with span(name) if name else nullcontext():
        context = contextvars.copy_context()
        return await asyncio.get_running_loop().run_in_executor(
            threads, lambda: context.run(work, *arguments)
        )
