"""Throughput and percentiles, as JSON's values and as tables."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Group
from rich.table import Column, Table

from triptych.bench.load import Outcome
from triptych.bench.targets import Failure, Reply
from triptych.bench.workloads import Recording

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_TOTALS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration_s": "Seconds",
    "requests_per_s": "Requests a second",
    "prompt_tokens_per_s": "Prompt tokens a second",
    "output_tokens_per_s": "Output tokens a second",
    "audio_s_per_s": "Audio seconds a second",
}
_TIMES = {
    "first_token_ms": "First token",
    "token_gap_ms": "Gap between pieces of text",
    "time_per_token_ms": "Each token after the first",
    "request_ms": "Whole request",
}


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Failed requests count towards the duration only. What was not measured is None."""
    duration = max(each.end for each in outcomes) - min(each.start for each in outcomes)
    good = [(each, each.result) for each in outcomes if isinstance(each.result, Reply)]
    streamed = [(each, reply) for each, reply in good if reply.arrivals]
    audio_seconds = sum(each.request.seconds for each, _ in good if isinstance(each.request, Recording))
    return {
        "completed": len(good),
        "failed": len(outcomes) - len(good),
        "duration_s": duration,
        "requests_per_s": len(good) / duration,
        "prompt_tokens_per_s": sum(reply.prompt_tokens for _, reply in good) / duration or None,
        "output_tokens_per_s": sum(reply.output_tokens for _, reply in good) / duration or None,
        "audio_s_per_s": audio_seconds / duration or None,
        "first_token_ms": _spread([reply.arrivals[0] - each.start for each, reply in streamed]),
        "token_gap_ms": _spread(
            [b - a for _, reply in streamed for a, b in itertools.pairwise(reply.arrivals)]
        ),
        "time_per_token_ms": _spread(
            [
                (each.end - reply.arrivals[0]) / (reply.output_tokens - 1)
                for each, reply in streamed
                if reply.output_tokens > 1
            ]
        ),
        "request_ms": _spread([each.end - each.start for each, _ in good]),
        "errors": dict(Counter(str(each.result) for each in outcomes if isinstance(each.result, Failure))),
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {name: 1000 * float(np.percentile(seconds, share)) for name, share in _PERCENTILES.items()}


def as_tables(summary: dict[str, Any]) -> Group:
    totals = Table("Throughput", Column(justify="right"), box=box.SIMPLE)
    for key, label in _TOTALS.items():
        if (value := summary[key]) is not None:
            totals.add_row(label, f"{value:.2f}" if isinstance(value, float) else str(value))
    times = Table("Milliseconds", *(Column(name, justify="right") for name in _PERCENTILES), box=box.SIMPLE)
    for key, label in _TIMES.items():
        if summary[key]:
            times.add_row(label, *(f"{value:.1f}" for value in summary[key].values()))
    return Group(totals, times) if times.rows else Group(totals)
