"""Thread pools for work that would block the event loop, shared fairly between requests.

Media has a pool of its own, so that a text request never queues behind an image or an audio file.
"""

import asyncio
import bisect
import contextvars
import math
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeVar

from triptych.core.admission import charged_bytes
from triptych.core.cancellation import cancel_event
from triptych.core.fair_queue import FairQueue
from triptych.core.limits import MEDIA_POOL_BUDGET_BYTES
from triptych.core.machine import usable_cores
from triptych.core.request_ids import request_id
from triptych.telemetry.traces import span

Result = TypeVar("Result")

_MIN_JOB_SECONDS = 0.001
_MAX_SHORT_JOB_SECONDS = 0.3
_TEXT_SECONDS_PER_BYTE = 1e-6
"""About how long tokenizing takes."""
_MAX_BYTES_ON_EVENT_LOOP = 2048


@dataclass(eq=False)
class _Job:
    """A call that waits for a thread or runs on one."""

    call: Callable[[], Any]
    request_id: str
    seconds: float
    num_bytes: int
    size_class: float
    """The longest estimate, in seconds, of the jobs whose threads this one shares."""
    finish_time: float
    """The job's virtual finish time in the `FairQueue`. Jobs start in this order."""
    future: Future[Any] = field(default_factory=Future)


class FairThreadPool:
    """Runs jobs in fair-queuing order, within a limit on threads and a budget of memory.

    A running job cannot be preempted, so each size class has threads of its own, and a short job never waits
    for a long one. `threads_by_size` maps the longest estimate of each class, in seconds, to its number of
    threads. A long job may take half of the memory that is free, and never the last quarter of the budget,
    so there is always room for a short one. One job at a time runs beyond the budget, so that a job of any
    size gets its turn.
    """

    def __init__(self, name: str, threads_by_size: Mapping[float, int], max_bytes: int = 0) -> None:
        self._executor = ThreadPoolExecutor(sum(threads_by_size.values()), thread_name_prefix=name)
        self._lock = threading.Lock()
        self._num_free_threads = Counter(threads_by_size)
        self._num_free_bytes = max_bytes
        self._num_bytes_for_short_jobs = max_bytes // 4
        self._over_budget: _Job | None = None
        self._waiting: list[_Job] = []
        self._fair_queue = FairQueue()

    async def run(self, call: Callable[[], Result], seconds: float, num_bytes: int = 0) -> Result:
        """Runs `call`, which is expected to take `seconds` of CPU time and `num_bytes` of memory.

        If the caller is cancelled, a waiting job never starts, and a running one is stopped by its next
        `raise_if_cancelled`.
        """
        is_cancelled = threading.Event()
        # The copy carries the request's id and current span to the thread.
        context = contextvars.copy_context()
        context.run(cancel_event.set, is_cancelled)
        job = self._add(lambda: context.run(call), max(seconds, _MIN_JOB_SECONDS), num_bytes)
        try:
            result: Result = await asyncio.wrap_future(job.future)
        except asyncio.CancelledError:
            is_cancelled.set()
            self._remove_if_waiting(job)
            raise
        finally:
            # An error's traceback holds this frame, so the job would close a cycle that keeps the request.
            del job
        return result

    def _add(self, call: Callable[[], Any], seconds: float, num_bytes: int) -> _Job:
        with self._lock:
            job = _Job(
                call=call,
                request_id=request_id.get(),
                seconds=seconds,
                num_bytes=num_bytes,
                size_class=min(size for size in self._num_free_threads if seconds <= size),
                finish_time=self._fair_queue.add(request_id.get(), seconds),
            )
            bisect.insort(self._waiting, job, key=attrgetter("finish_time"))
            self._start_waiting()
        return job

    def _remove_if_waiting(self, job: _Job) -> None:
        with self._lock:
            if job in self._waiting:
                self._waiting.remove(job)
                self._fair_queue.cancel(job.request_id, job.seconds)

    def _start_waiting(self) -> None:
        self._waiting = [job for job in self._waiting if not self._try_start(job)]

    def _try_start(self, job: _Job) -> bool:
        """Gives a job its thread and its memory if the rules allow that now. Returns whether they did."""
        if not self._num_free_threads[job.size_class]:
            return False
        max_bytes = self._num_free_bytes
        if job.seconds > _MAX_SHORT_JOB_SECONDS:
            max_bytes = min(max_bytes // 2, max(max_bytes - self._num_bytes_for_short_jobs, 0))
        if job.num_bytes <= max_bytes:
            self._num_free_bytes -= job.num_bytes
        elif self._over_budget is None:
            self._over_budget = job
        else:
            return False
        self._num_free_threads[job.size_class] -= 1
        self._executor.submit(self._execute, job)
        return True

    def _execute(self, job: _Job) -> None:
        """Runs a job on the current thread, and then passes its thread and memory on."""
        if job.future.set_running_or_notify_cancel():
            try:
                job.future.set_result(job.call())
            except BaseException as error:
                _clear_locals(error)
                job.future.set_exception(error)
        with self._lock:
            self._num_free_threads[job.size_class] += 1
            if job is self._over_budget:
                self._over_budget = None
            else:
                self._num_free_bytes += job.num_bytes
            self._fair_queue.advance(job.seconds)
            self._start_waiting()
        # As in `run`, an error's traceback holds this frame.
        del job


def _clear_locals(error: BaseException | None) -> None:
    """Frees what a failed job had allocated, which the tracebacks of its errors would keep alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _threads_by_size(max_threads: int) -> dict[float, int]:
    """Returns a pool's size classes. The longest jobs get the fewest threads, to leave cores for the rest."""
    num_threads = min(max(usable_cores(), 2), max_threads)
    return {
        0.03: num_threads + 1,
        _MAX_SHORT_JOB_SECONDS: num_threads,
        2.0: num_threads,
        math.inf: num_threads // 2,
    }


_TEXT_POOL = FairThreadPool("text", _threads_by_size(max_threads=16))
_MEDIA_POOL = FairThreadPool("media", _threads_by_size(max_threads=4), MEDIA_POOL_BUDGET_BYTES)


async def run_in_text_pool(function: Callable[..., Result], *args: Any, span_name: str) -> Result:
    """Calls `function(*args)` on a text thread, in a tracing span. The request's size stands for its cost."""
    with span(span_name):
        return await _TEXT_POOL.run(lambda: function(*args), charged_bytes() * _TEXT_SECONDS_PER_BYTE)


async def run_text_by_size(function: Callable[..., Result], *args: Any) -> Result:
    """Like `run_in_text_pool`, but a small request's work is done at once, which is quicker."""
    if charged_bytes() <= _MAX_BYTES_ON_EVENT_LOOP:
        return function(*args)
    return await run_in_text_pool(function, *args, span_name="prepare")


async def run_in_media_pool(
    function: Callable[..., Result], *args: Any, span_name: str = "", seconds: float = 0, num_bytes: int = 0
) -> Result:
    """Calls `function(*args)` on a media thread. Work that repeats without end gives no span name.

    Work that may be long or large gives estimates of its CPU time and peak memory.
    """
    with span(span_name) if span_name else nullcontext():
        return await _MEDIA_POOL.run(lambda: function(*args), seconds, num_bytes)
