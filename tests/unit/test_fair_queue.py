"""The order that weighted fair queuing gives, and the encoder's input budget that is built on it."""

import asyncio
import random

import pytest

from triptych.core.fair_queue import MAX_SHARES, FairQueue
from triptych.encoder.input_budget import InputBudget


def test_equal_jobs_keep_their_order_and_a_small_one_overtakes():
    queue = FairQueue()
    first = queue.add("first", 100)
    queue.advance(10)
    second = queue.add("second", 100)
    small = queue.add("small", 10)
    assert small < first < second


def test_a_request_with_many_jobs_takes_turns():
    queue = FairQueue()
    many = [queue.add("many", 10) for _ in range(100)]
    queue.advance(25)
    assert many[2] < queue.add("later", 10) < many[3]


def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    queue = FairQueue()
    large = queue.add("large", 1000)
    num_overtaking = 0
    while queue.add(str(num_overtaking), 10) < large:
        queue.advance(10)
        num_overtaking += 1
        assert num_overtaking <= 100 * MAX_SHARES
    assert num_overtaking >= 100


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_remembered_of_jobs_that_were_done_or_cancelled(seed):
    rng = random.Random(seed)
    queue = FairQueue()
    jobs = []
    for step in range(400):
        if step < 200 and rng.random() < 0.6:
            jobs.append((rng.choice("abcdef"), rng.choice([1, 10, 1000])))
            queue.add(*jobs[-1])
        elif jobs:
            request_id, cost = jobs.pop(rng.randrange(len(jobs)))
            if rng.random() < 0.3:
                queue.cancel(request_id, cost)
            else:
                queue.advance(cost)
    finish_times = [queue.add(request_id, 1) for request_id in [*"abcdef", "new"]]
    assert finish_times == pytest.approx([finish_times[-1]] * 7, abs=1e-6)


@pytest.mark.parametrize("seed", range(10))
async def test_every_item_gets_its_turn_within_the_budget_and_one_item_more(seed):
    rng = random.Random(seed)
    budget = InputBudget(100)
    held = []

    async def encode(request_id, num_bytes):
        reservation = await budget.reserve(request_id, num_bytes)
        held.append(num_bytes)
        try:
            assert sum(held) - max(held) <= 100
            for _ in range(rng.randrange(5)):
                await asyncio.sleep(0)
        finally:
            held.remove(num_bytes)
            budget.release(reservation, was_encoded=True)

    tasks = [asyncio.create_task(encode(rng.choice("abcd"), rng.choice([1, 20, 45, 300]))) for _ in range(60)]
    cancelled = rng.sample(tasks, 15)
    for task in cancelled:
        await asyncio.sleep(0)
        task.cancel()
    async with asyncio.timeout(10):
        await asyncio.gather(*(task for task in tasks if task not in cancelled))
        await asyncio.wait(cancelled)
        # All the memory is free again.
        await budget.reserve("a", 50)
        await budget.reserve("b", 300)
