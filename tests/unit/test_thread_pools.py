"""The tokenizer's thread pools: fair order, size classes, the memory budget and hang-ups."""

import asyncio
import math
import threading
import weakref

import pytest

from triptych.core.cancellation import cancel_event, raise_if_cancelled
from triptych.core.request_ids import request_id
from triptych.tokenizer.thread_pools import FairThreadPool

SHORT = 0.01
LONG = 10


class Jobs:
    """Jobs that record their start, and then hold their thread until `finish` is called."""

    def __init__(self, num_long_threads=1, max_bytes=0):
        self.pool = FairThreadPool("test", {1: 1, math.inf: num_long_threads}, max_bytes)
        self.started = []
        self._tasks = []
        self._may_end = threading.Event()

    async def add(self, name, seconds=LONG, num_bytes=0):
        """Queues a job for the request that the name's first letter stands for."""

        def job():
            self.started.append(name)
            assert self._may_end.wait(20)

        request_id.set(name[0])
        self._tasks.append(asyncio.create_task(self.pool.run(job, seconds, num_bytes)))
        await asyncio.sleep(0)
        return self._tasks[-1]

    async def wait_for(self, *names):
        async with asyncio.timeout(10):
            while not set(names) <= set(self.started):  # noqa: ASYNC110
                await asyncio.sleep(0.001)

    async def finish(self):
        self._may_end.set()
        await asyncio.wait(self._tasks)


async def test_requests_take_turns():
    jobs = Jobs()
    for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
        await jobs.add(name)
    await jobs.finish()
    assert jobs.started == ["a1", "b1", "c1", "a2", "b2", "a3"]


async def test_a_short_job_does_not_wait_for_long_ones():
    jobs = Jobs()
    await jobs.add("a")
    await jobs.add("b")
    await jobs.add("small", SHORT)
    await jobs.wait_for("a", "small")
    assert "b" not in jobs.started
    await jobs.finish()


async def test_one_job_exceeds_the_memory_budget_and_small_ones_still_fit():
    jobs = Jobs(num_long_threads=8, max_bytes=100)
    for name, num_bytes in {"a": 500, "b": 500, "c": 50, "d": 50, "e": 25, "f": 5}.items():
        await jobs.add(name, num_bytes=num_bytes)
    await jobs.add("short", SHORT, num_bytes=25)
    await jobs.wait_for("a", "c", "e", "short")
    assert sorted(jobs.started) == ["a", "c", "e", "short"]
    await jobs.finish()
    assert len(jobs.started) == 7


async def test_a_cancelled_job_never_starts_and_is_not_held_against_its_request():
    jobs = Jobs()
    await jobs.add("a")
    cancelled = await jobs.add("b1")
    cancelled.cancel()
    await asyncio.wait([cancelled])
    await jobs.add("b2")
    await jobs.add("c")
    await jobs.finish()
    assert jobs.started == ["a", "b2", "c"]


async def test_a_running_job_stops_when_its_caller_is_cancelled():
    pool = FairThreadPool("test", {math.inf: 1})
    has_started = threading.Event()
    steps = []

    def job():
        raise_if_cancelled()
        steps.append("first")
        has_started.set()
        cancel_event.get().wait(10)
        raise_if_cancelled()
        steps.append("second")

    task = asyncio.create_task(pool.run(job, LONG))
    await asyncio.to_thread(has_started.wait, 10)
    task.cancel()
    assert await pool.run(steps.copy, LONG) == ["first"]


async def test_an_error_does_not_keep_a_jobs_memory():
    references = []

    def allocate():
        pixels = threading.Event()
        references.append(weakref.ref(pixels))
        raise OSError

    def job():
        try:
            allocate()
        except OSError:
            raise ValueError("damaged") from None

    with pytest.raises(ValueError, match="damaged") as caught:
        await FairThreadPool("test", {math.inf: 1}).run(job, SHORT)
    assert caught.value.__context__
    assert references[0]() is None
