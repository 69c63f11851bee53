"""The load tool's pacing and arithmetic."""

import asyncio
import random

import pytest

from triptych.bench.load import Outcome, Pace, apply_load
from triptych.bench.report import summarise
from triptych.bench.targets import Failure, Reply
from triptych.bench.workloads import Question, Recording

QUESTION = Question("", (), False, 4)


def test_the_summary_of_known_timings():
    summary = summarise(
        [
            Outcome(QUESTION, 0.0, 4.0, Reply([1.0, 2.0, 4.0], prompt_tokens=10, output_tokens=4)),
            Outcome(QUESTION, 1.0, 7.0, Reply([4.0, 7.0], prompt_tokens=20, output_tokens=2)),
            Outcome(Recording(b"", 25), 2.0, 3.0, Reply()),
            Outcome(Recording(b"", 99), 2.0, 10.0, Failure("no")),
        ]
    )
    assert [summary[key] for key in ("completed", "failed", "duration_s", "errors")] == [3, 1, 10, {"no": 1}]
    assert [summary[f"{key}_per_s"] for key in ("requests", "prompt_tokens", "output_tokens", "audio_s")] == [
        0.3,
        3,
        0.6,
        2.5,
    ]
    assert summary["first_token_ms"] == pytest.approx({"p50": 2000, "p90": 2800, "p99": 2980, "max": 3000})
    assert [summary[key]["p50"] for key in ("token_gap_ms", "time_per_token_ms", "request_ms")] == [
        2000,
        2000,
        4000,
    ]


async def most_at_once(pace, count):
    running = most = 0

    async def send(_):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(0.02)
        running -= 1
        return Reply()

    outcomes = await apply_load(send, [QUESTION] * count, pace, random.Random(0), lambda: None)
    return most, outcomes


async def test_a_fixed_number_of_clients():
    most, outcomes = await most_at_once(Pace(concurrency=3, rate=None, timeout=30), 10)
    assert (most, len(outcomes)) == (3, 10)


async def test_arrivals_keep_their_rate_however_slow_the_server():
    most, outcomes = await most_at_once(Pace(concurrency=20, rate=10_000, timeout=30), 400)
    assert most == 20
    assert outcomes[-1].start - outcomes[0].start == pytest.approx(0.04, rel=0.15)


async def test_a_request_that_takes_too_long_has_failed():
    _, [outcome] = await most_at_once(Pace(1, None, timeout=0.001), 1)
    assert "no whole answer" in str(outcome.result)
