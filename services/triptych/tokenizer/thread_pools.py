"""Thread pools for work that would block the event loop.

Media has a pool of its own, so that a text request never queues behind an image or an audio file.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar

from triptych.core.machine import usable_cores
from triptych.telemetry.traces import span

Result = TypeVar("Result")

_TEXT_POOL = ThreadPoolExecutor(min(usable_cores() + 2, 16), thread_name_prefix="text")
# The number of media threads also bounds the memory that decoded images take.
_MEDIA_POOL = ThreadPoolExecutor(min(usable_cores() + 1, 4), thread_name_prefix="media")


async def run_in_text_pool(function: Callable[..., Result], *args: Any, span_name: str) -> Result:
    """Calls `function(*args)` on a text thread, inside a tracing span."""
    return await _run_in_pool(_TEXT_POOL, function, args, span_name)


async def run_in_media_pool(function: Callable[..., Result], *args: Any, span_name: str = "") -> Result:
    """Calls `function(*args)` on a media thread. Work that repeats without end gives no span name."""
    return await _run_in_pool(_MEDIA_POOL, function, args, span_name)


async def _run_in_pool(
    pool: Executor, function: Callable[..., Result], args: tuple[Any, ...], span_name: str
) -> Result:
    with span(span_name) if span_name else nullcontext():
        # The copy carries the request's id and current span to the thread.
        context = contextvars.copy_context()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(pool, lambda: context.run(function, *args))
