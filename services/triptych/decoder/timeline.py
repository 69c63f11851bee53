"""Where a request's time in the decoder went, for its trace and for the metrics."""

import time

from opentelemetry import trace
from prometheus_client import Counter, Histogram

from triptych.decoder.engine import Engine
from triptych.telemetry import metrics
from triptych.telemetry.traces import tracer

_MAX_PHASES = 64
_QUEUE_TIME = Histogram(
    "vllm:request_queue_time_seconds",
    "The wait for embeddings and for a place in a step.",
    buckets=metrics.SECONDS,
)
_TOKEN_GAP = Histogram("vllm:inter_token_latency_seconds", "Between two tokens.", buckets=metrics.SECONDS)
_PREFIX_QUERIES = Counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
_PREFIX_HITS = Counter("vllm:prefix_cache_hits", "Prompt tokens found there.")


class Timeline:
    """The engine's thread writes it."""

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens, self._phases = prompt_tokens, [("queue", time.time_ns())]
        self._last_token = 0.0

    def scheduled(self) -> None:
        phase, since = self._phases[-1]
        if phase == "queue":
            _QUEUE_TIME.observe(max(time.time_ns() - since, 0) / 1e9)
        if phase in ("queue", "preempted"):
            self._enter("prefill")

    def preempted(self) -> None:
        self._enter("preempted")

    def sampled(self, cached_tokens: int, now: float) -> None:
        if self._last_token:
            _TOKEN_GAP.observe(now - self._last_token)
        else:
            _PREFIX_QUERIES.inc(self._prompt_tokens)
            _PREFIX_HITS.inc(min(cached_tokens, self._prompt_tokens))
        self._last_token = now
        if self._phases[-1][0] != "decode":
            self._enter("decode")

    def trace(self) -> None:
        """Gives the current span a child for each phase."""
        if trace.get_current_span().is_recording():
            phases = self._phases.copy()
            for (name, start), (_, end) in zip(phases, [*phases[1:], ("", time.time_ns())], strict=True):
                tracer.start_span(name, start_time=start).end(end)

    def _enter(self, phase: str) -> None:
        self._phases[_MAX_PHASES:] = []
        self._phases.append((phase, time.time_ns()))


def publish_metrics(engine: Engine) -> None:
    scheduler = engine.scheduler
    pool, capacity = scheduler.pool, scheduler.capacity
    metrics.gauge(
        "vllm:num_requests_running", "Requests that hold KV blocks.", lambda: len(scheduler.running)
    )
    metrics.gauge(
        "vllm:num_requests_waiting",
        "Requests that wait for blocks or a place in a step. Those that wait for an encoder are its backlog.",
        lambda: len(scheduler.waiting),
    )
    metrics.gauge(
        "vllm:kv_cache_usage_perc",
        "The share of KV blocks in use, from 0 to 1.",
        lambda: 1 - pool.free / pool.size,
    )
    sizes = {"block_size": str(capacity.block_size), "num_gpu_blocks": str(capacity.blocks)}
    metrics.gauge("vllm:cache_config_info", "The KV cache's size, in its labels.", lambda: 1, **sizes)
    metrics.counter("vllm:num_preemptions", "Requests preempted.", lambda: scheduler.preemptions)
