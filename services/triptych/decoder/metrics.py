"""The decoder's Prometheus metrics, and the timeline of each request that feeds them and its trace."""

import time
from collections.abc import Callable
from functools import partial

from prometheus_client import Counter, Histogram

from triptych.decoder.scheduling.scheduler import Scheduler
from triptych.decoder.scheduling.speculator import SpecDecodingStats
from triptych.internal.v1.decoder_pb2 import (
    REQUEST_STATE_QUEUED,
    REQUEST_STATE_RUNNING,
    REQUEST_STATE_WAITING_FOR_ENCODER,
)
from triptych.telemetry import metrics
from triptych.telemetry.metrics import RUNNING_HELP, WAITING_HELP
from triptych.telemetry.traces import record_span

_MAX_PHASES = 64
"""Bounds the spans of a request that is preempted again and again."""

_QUEUE_TIME = Histogram(
    "vllm:request_queue_time_seconds",
    "The wait for a first place in a step, without that for embeddings.",
    buckets=metrics.LATENCY_BUCKETS,
)
_INTER_TOKEN_LATENCY = Histogram(
    "vllm:inter_token_latency_seconds", "Between two tokens.", buckets=metrics.LATENCY_BUCKETS
)
_PREFIX_CACHE_QUERIES = Counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
_PREFIX_CACHE_HITS = Counter("vllm:prefix_cache_hits", "Prompt tokens found there.")


class RequestTimeline:
    """The start times of a request's phases: wait for encoder, queue, prefill, decode and preempted.

    Only the engine thread writes it.
    """

    def __init__(self, num_prompt_tokens: int) -> None:
        self._num_prompt_tokens = num_prompt_tokens
        self._phases = [("queue", time.time_ns())]
        self._last_output_time = 0.0
        self._has_run = False
        self.state = REQUEST_STATE_QUEUED

    def on_waiting(self, *, lacks_embeddings: bool) -> None:
        """Notes that the request has arrived, got embeddings or been preempted."""
        state = REQUEST_STATE_WAITING_FOR_ENCODER if lacks_embeddings else REQUEST_STATE_QUEUED
        if state == self.state:
            return
        self.state = state
        if lacks_embeddings:
            self._start_phase("wait for encoder")
        else:
            self._start_phase("preempted" if self._has_run else "queue")

    def on_scheduled(self) -> None:
        """Notes that a request which was waiting takes part in a step."""
        if not self._has_run:
            _, start_ns = self._phases[-1]
            _QUEUE_TIME.observe(max(time.time_ns() - start_ns, 0) / 1e9)
        self._has_run = True
        self.state = REQUEST_STATE_RUNNING
        self._start_phase("prefill")

    def on_output(self, num_cached_tokens: int, now: float) -> None:
        """Notes a step's output for the request, at `now` on the monotonic clock."""
        if self._last_output_time:
            _INTER_TOKEN_LATENCY.observe(now - self._last_output_time)
        else:
            _PREFIX_CACHE_QUERIES.inc(self._num_prompt_tokens)
            _PREFIX_CACHE_HITS.inc(min(num_cached_tokens, self._num_prompt_tokens))
        self._last_output_time = now
        if self._phases[-1][0] != "decode":
            self._start_phase("decode")

    def record_trace(self) -> None:
        """Gives the current trace span a child for each phase."""
        phases = self._phases.copy()
        end_times = [start_ns for _, start_ns in phases[1:]] + [time.time_ns()]
        for (name, start_ns), end_ns in zip(phases, end_times, strict=True):
            record_span(name, start_ns, end_ns)

    def _start_phase(self, phase: str) -> None:
        del self._phases[_MAX_PHASES:]
        self._phases.append((phase, time.time_ns()))


def publish_scheduler_metrics(scheduler: Scheduler, count_in_state: Callable[[int], int]) -> None:
    """Registers the metrics that are read from the scheduler at each scrape."""
    block_pool = scheduler.kv_cache_manager.block_pool
    metrics.gauge("vllm:num_requests_running", RUNNING_HELP, lambda: count_in_state(REQUEST_STATE_RUNNING))
    metrics.gauge(
        "vllm:num_requests_waiting",
        WAITING_HELP,
        lambda: count_in_state(REQUEST_STATE_QUEUED),
    )
    metrics.gauge(
        "vllm:kv_cache_usage_perc",
        "The share of KV blocks in use, from 0 to 1.",
        lambda: 1 - block_pool.num_free_blocks / block_pool.num_blocks,
    )
    labels = {"block_size": str(scheduler.config.block_size), "num_gpu_blocks": str(block_pool.num_blocks)}
    metrics.gauge("vllm:cache_config_info", "The KV cache's size, in its labels.", lambda: 1, **labels)
    metrics.counter("vllm:num_preemptions", "Requests preempted.", lambda: scheduler.num_preemptions)
    if scheduler.speculator:
        _publish_spec_decoding_metrics(scheduler.speculator.stats)


def _publish_spec_decoding_metrics(stats: SpecDecodingStats) -> None:
    metrics.counter("vllm:spec_decode_num_drafts", "Drafts verified.", lambda: stats.num_drafts)
    metrics.counter("vllm:spec_decode_num_draft_tokens", "Their tokens.", lambda: stats.num_draft_tokens)
    metrics.counter(
        "vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", lambda: stats.num_accepted_tokens
    )

    def num_accepted_at(position: int) -> int:
        return stats.num_accepted_tokens_per_pos[position]

    for position in range(len(stats.num_accepted_tokens_per_pos)):
        metrics.counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted, by their position in the draft.",
            partial(num_accepted_at, position),
            position=str(position),
        )
