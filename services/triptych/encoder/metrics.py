"""The timeline of each item in the encoder, which feeds its histograms and its trace."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import Histogram

from triptych.telemetry.metrics import LATENCY_BUCKETS
from triptych.telemetry.traces import record_span

_QUEUE_TIME = Histogram(
    "triptych_encoder_queue_time_seconds",
    "From the arrival of an item or of a group of texts to its first batch.",
    buckets=LATENCY_BUCKETS,
)
_COMPUTE_TIME = Histogram(
    "triptych_encoder_compute_time_seconds", "From its first batch to its result.", buckets=LATENCY_BUCKETS
)


class ItemTimeline:
    """When an item left the queue. The calls that wait for one item share its timeline."""

    def __init__(self) -> None:
        self.start_time: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        """The time in nanoseconds at which the item's first batch began. A cache hit never has one."""

    def on_start(self) -> None:
        if not self.start_time.done():
            self.start_time.set_result(time.time_ns())

    async def wait_for_start(self, result: asyncio.Future[Any]) -> bool:
        """Waits until the item is being computed, and returns True, or until `result` is done."""
        await asyncio.wait([self.start_time, result], return_when=asyncio.FIRST_COMPLETED)
        return not result.done()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Reports the block, which is one call's wait for the item, as queue time and compute time."""
        arrival_ns = time.time_ns()
        is_finished = False
        try:
            yield
            is_finished = True
        finally:
            end_ns = time.time_ns()
            if self.start_time.done():
                start_ns = max(self.start_time.result(), arrival_ns)
                _QUEUE_TIME.observe((start_ns - arrival_ns) / 1e9)
                record_span("encoder queue", arrival_ns, start_ns)
                record_span("encode", start_ns, end_ns)
                if is_finished:
                    _COMPUTE_TIME.observe((end_ns - start_ns) / 1e9)
            elif not is_finished:
                record_span("encoder queue", arrival_ns, end_ns)
