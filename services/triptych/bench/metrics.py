"""Computes a benchmark's throughput and latency percentiles, and formats them as tables."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Group
from rich.table import Column, Table

from triptych.bench.backends import BenchmarkError
from triptych.bench.load_generator import RequestResult
from triptych.bench.workloads import EmbeddingRequest, TranscriptionRequest

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_THROUGHPUT_LABELS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration_s": "Seconds",
    "requests_per_s": "Requests a second",
    "embeddings_per_s": "Embeddings a second",
    "prompt_tokens_per_s": "Prompt tokens a second",
    "output_tokens_per_s": "Output tokens a second",
    "audio_s_per_s": "Audio seconds a second",
}
_LATENCY_LABELS = {
    "first_token_ms": "First token",
    "token_gap_ms": "Gap between pieces of text",
    "time_per_token_ms": "Each token after the first",
    "request_ms": "Whole request",
}


def calculate_metrics(results: Sequence[RequestResult]) -> dict[str, Any]:
    """Returns the metrics as `--json` writes them. One that could not be measured is None.

    Failed requests lengthen the duration, but add nothing to the throughputs or the latencies.
    """
    start_time = min(result.start_time for result in results)
    end_time = max(result.end_time for result in results)
    duration = end_time - start_time

    errors: Counter[str] = Counter()
    prompt_tokens = 0
    output_tokens = 0
    num_embeddings = 0
    audio_durations = []
    ttfts = []  # Time to first token.
    itls = []  # Inter-token latency: the time between two streamed chunks.
    tpots = []  # Time per output token, after the first.
    e2els = []  # End-to-end latency.
    for result in results:
        response = result.response
        if isinstance(response, BenchmarkError):
            errors[str(response)] += 1
            continue
        prompt_tokens += response.prompt_tokens
        output_tokens += response.output_tokens
        if isinstance(result.request, TranscriptionRequest):
            audio_durations.append(result.request.duration_seconds)
        if isinstance(result.request, EmbeddingRequest):
            num_embeddings += len(result.request.texts) or 1
        e2els.append(result.end_time - result.start_time)
        if not response.chunk_times:
            continue
        first_token_time = response.chunk_times[0]
        ttfts.append(first_token_time - result.start_time)
        itls += [later - earlier for earlier, later in itertools.pairwise(response.chunk_times)]
        if response.output_tokens > 1:
            tpots.append((result.end_time - first_token_time) / (response.output_tokens - 1))

    num_failed = errors.total()
    num_completed = len(results) - num_failed
    return {
        "completed": num_completed,
        "failed": num_failed,
        "duration_s": duration,
        "requests_per_s": num_completed / duration,
        "embeddings_per_s": num_embeddings / duration or None,
        "prompt_tokens_per_s": prompt_tokens / duration or None,
        "output_tokens_per_s": output_tokens / duration or None,
        "audio_s_per_s": sum(audio_durations) / duration or None,
        "first_token_ms": _percentiles_ms(ttfts),
        "token_gap_ms": _percentiles_ms(itls),
        "time_per_token_ms": _percentiles_ms(tpots),
        "request_ms": _percentiles_ms(e2els),
        "errors": dict(errors),
    }


def _percentiles_ms(seconds: list[float]) -> dict[str, float] | None:
    """Returns each of `_PERCENTILES` in milliseconds, or None if there are no samples."""
    if not seconds:
        return None
    return {name: 1000 * float(np.percentile(seconds, percent)) for name, percent in _PERCENTILES.items()}


def format_tables(metrics: dict[str, Any]) -> Group:
    """Formats the result of `calculate_metrics` as tables of throughputs, latencies and stages."""
    throughputs = Table("Throughput", Column(justify="right"), box=box.SIMPLE)
    for key, label in _THROUGHPUT_LABELS.items():
        value = metrics[key]
        if value is not None:
            throughputs.add_row(label, f"{value:.2f}" if isinstance(value, float) else str(value))

    percentile_columns = [Column(name, justify="right") for name in _PERCENTILES]
    latencies = Table("Milliseconds", *percentile_columns, box=box.SIMPLE)
    for key, label in _LATENCY_LABELS.items():
        if metrics[key]:
            cells = [f"{value:.1f}" for value in metrics[key].values()]
            latencies.add_row(label, *cells)

    stages = Table("Stage", Column("Busy", justify="right"), box=box.SIMPLE)
    for stage, share in (metrics.get("busy_share") or {}).items():
        stages.add_row(stage, f"{share:.0%}")
    if ratio := metrics.get("encoders_per_decoder"):
        stages.add_row("Encoders for each decoder", f"{ratio:.1f}")
    return Group(*(table for table in (throughputs, latencies, stages) if table.rows))
