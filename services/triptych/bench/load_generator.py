"""Sends requests with a fixed concurrency, at a Poisson arrival rate, or both, and times each one."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from triptych.bench.backends import BenchmarkError, Response
from triptych.bench.workloads import Request


@dataclass(frozen=True)
class LoadConfig:
    """When a benchmark's requests are sent, and how long each may take."""

    max_concurrency: int | None
    """The most requests in flight at once. None means no limit."""
    request_rate: float | None
    """Mean requests per second, with Poisson arrivals. None sends each as soon as concurrency allows."""
    timeout: float
    """Seconds after which a request counts as failed."""


@dataclass(frozen=True)
class RequestResult:
    """One request, its start and end on the `perf_counter` clock, and its response or error."""

    request: Request
    start_time: float
    end_time: float
    response: Response | BenchmarkError


async def generate_load(
    send: Callable[[Request], Awaitable[Response]],
    requests: Sequence[Request],
    config: LoadConfig,
    rng: random.Random,
    on_done: Callable[[], None],
) -> list[RequestResult]:
    """Sends every request, calling `on_done` as each ends, and returns the results in the same order."""
    semaphore = asyncio.Semaphore(config.max_concurrency or len(requests))
    request_rate = config.request_rate
    intervals = [rng.expovariate(request_rate) if request_rate else 0.0 for _ in requests[1:]]
    arrival_times = itertools.accumulate(intervals, initial=time.perf_counter())

    async def run_request(request: Request, arrival_time: float) -> RequestResult:
        if request_rate:
            await asyncio.sleep(arrival_time - time.perf_counter())
        async with semaphore:
            # With a rate, queueing here counts as latency, or a slow server would hide its backlog.
            start_time = arrival_time if request_rate else time.perf_counter()
            response: Response | BenchmarkError
            try:
                response = await asyncio.wait_for(send(request), config.timeout)
            except TimeoutError:
                response = BenchmarkError(f"no whole answer within {config.timeout:g} s")
            except BenchmarkError as error:
                response = error
            end_time = time.perf_counter()
        on_done()
        return RequestResult(request, start_time, end_time, response)

    arrivals = zip(requests, arrival_times, strict=True)
    return await asyncio.gather(*(run_request(request, arrival_time) for request, arrival_time in arrivals))
