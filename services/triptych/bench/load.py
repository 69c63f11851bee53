"""Paces requests: by a fixed number of clients, by an arrival rate, or by both."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from triptych.bench.targets import Failure, Reply
from triptych.bench.workloads import Request


@dataclass(frozen=True)
class Pace:
    concurrency: int | None
    rate: float | None
    """Requests a second, arriving independently of each other."""
    timeout: float


@dataclass(frozen=True)
class Outcome:
    request: Request
    start: float
    end: float
    result: Reply | Failure


async def apply_load(
    send: Callable[[Request], Awaitable[Reply]],
    requests: Sequence[Request],
    pace: Pace,
    rng: random.Random,
    on_done: Callable[[], None],
) -> list[Outcome]:
    clients = asyncio.Semaphore(pace.concurrency or len(requests))
    gaps = [rng.expovariate(pace.rate) if pace.rate else 0.0 for _ in requests[1:]]
    arrivals = itertools.accumulate(gaps, initial=time.perf_counter())

    async def run(request: Request, arrival: float) -> Outcome:
        if pace.rate:
            await asyncio.sleep(arrival - time.perf_counter())
        async with clients:
            # At a rate, waiting for a free client counts, or a slow server would hide its own backlog.
            start = arrival if pace.rate else time.perf_counter()
            result: Reply | Failure
            try:
                result = await asyncio.wait_for(send(request), pace.timeout)
            except TimeoutError:
                result = Failure(f"no whole answer within {pace.timeout:g} s")
            except Failure as failure:
                result = failure
            outcome = Outcome(request, start, time.perf_counter(), result)
        on_done()
        return outcome

    return await asyncio.gather(*itertools.starmap(run, zip(requests, arrivals, strict=True)))
