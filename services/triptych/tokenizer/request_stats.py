"""The tokenizer's requests in flight and its totals, for its gauges and its periodic line of statistics."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from triptych.telemetry import metrics
from triptych.telemetry.timeline import Phase, Timeline

logger = logging.getLogger(__name__)

_STATS_SECONDS = 10


@dataclass
class RequestStats:
    """What this process's requests are doing. The event loop changes it, and any thread may read it."""

    is_live_by_timeline: dict[Timeline, bool] = field(default_factory=dict)
    """The timeline of each request in flight, and whether the request is a live session."""
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0

    def count(self, *, running: bool, with_decoders: bool) -> int:
        """Counts running or waiting requests. A live session that waits for its speaker is running."""
        return sum(
            (timeline.phase >= Phase.ENCODE or (is_live and timeline.phase is Phase.PREPROCESS)) == running
            for timeline, is_live in list(self.is_live_by_timeline.items())
            if with_decoders or not timeline.is_in_decoder
        )

    def publish_metrics(self) -> None:
        """Registers the gauges of the requests that no decoder counts, so that the stages' add up to all."""
        metrics.gauge(
            "vllm:num_requests_running",
            metrics.RUNNING_HELP,
            lambda: self.count(running=True, with_decoders=False),
        )
        metrics.gauge(
            "vllm:num_requests_waiting",
            metrics.WAITING_HELP,
            lambda: self.count(running=False, with_decoders=False),
        )

    async def log_stats(self, get_decoder_counters: Callable[[], Iterable[Mapping[str, int]]]) -> None:
        """Logs the throughput and the queues at intervals, unless nothing has happened."""
        while True:
            num_prompt_tokens = self.num_prompt_tokens
            num_output_tokens = self.num_output_tokens
            await asyncio.sleep(_STATS_SECONDS)
            fields = {
                "prompt_tokens_per_s": (self.num_prompt_tokens - num_prompt_tokens) / _STATS_SECONDS,
                "output_tokens_per_s": (self.num_output_tokens - num_output_tokens) / _STATS_SECONDS,
                "running": self.count(running=True, with_decoders=True),
                "waiting": self.count(running=False, with_decoders=True),
            }
            if not any(fields.values()):
                continue
            usages = [
                each["used_blocks"] / each["blocks"] for each in get_decoder_counters() if each.get("blocks")
            ]
            if usages:
                fields["kv_cache_usage"] = round(max(usages), 3)
            logger.info("stats", extra={"fields": fields})


request_stats = RequestStats()
