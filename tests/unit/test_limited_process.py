"""Costly inputs are bounded, delay only each other, and stop when their caller does."""

import asyncio
import os

import psutil
import pytest

from triptych.core.limited_process import LimitedProcessPool, LimitExceeded
from triptych.core.work_queue import WorkQueue

WORKER = """
import os
from triptych.core.limited_process import serve_once

def work(data):
    while data.startswith(b"spin"):
        pass
    if data == b"grow":
        bytearray(3 << 30)
    return str(os.getpid()).encode()

serve_once(work)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "limited_worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return "limited_worker"


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def slow_workers(max_cpu_seconds):
    """Returns the subprocesses that run with this time limit."""
    processes = psutil.Process().children()
    commands = {process: command_of(process) for process in processes}
    return [process for process, command in commands.items() if command[-1:] == [str(max_cpu_seconds)]]


async def test_equal_inputs_share_one_process(module):
    pool = LimitedProcessPool(module, max_cpu_seconds=1)
    results = await asyncio.gather(*(pool.run(b"same") for _ in range(5)))
    assert len({result.output for result in results}) == 1
    assert not results[0].is_slow


@pytest.mark.slow
async def test_time_and_memory_are_limited(module):
    pool = LimitedProcessPool(module, max_cpu_seconds=0.4)
    with pytest.raises(LimitExceeded, match=r"takes more than 0\.4 s"):
        await pool.run(b"spin")
    with pytest.raises(LimitExceeded, match="too large"):
        await pool.run(b"grow")


@pytest.mark.slow
async def test_cheap_input_passes_costly_ones_and_cancelling_ends_their_process(module):
    pool = LimitedProcessPool(module, max_cpu_seconds=999)
    costly = [asyncio.create_task(pool.run(b"spin%d" % index)) for index in range(3)]
    try:
        while not slow_workers(999):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await pool.run(b"cheap")
        assert not any(task.done() for task in costly)
        [process] = slow_workers(999)
    finally:
        for task in costly:
            task.cancel()
        await asyncio.wait(costly)
    await asyncio.to_thread(process.wait, 30)
    assert not slow_workers(999)


async def test_slots_go_to_the_newest_and_the_oldest_in_turn_and_a_key_queues_once():
    queue = WorkQueue(1, "test")
    order = []

    async def work(key):
        async with queue.slot(key):
            order.append(key)

    async with queue.slot("first"):
        tasks = [asyncio.create_task(work(key)) for key in "abcxdeee"]
        await asyncio.sleep(0)
        tasks[3].cancel()
    await asyncio.wait(tasks)
    assert "".join(order[:3]) == "ead"
    assert sorted(order) == list("abcdeee")
