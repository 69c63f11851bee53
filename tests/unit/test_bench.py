"""The benchmark's load generator and metrics, without a server."""

import asyncio
import random

import pytest

from triptych.bench.backends import BenchmarkError, Response
from triptych.bench.load_generator import LoadConfig, RequestResult, generate_load
from triptych.bench.metrics import calculate_metrics
from triptych.bench.workloads import ChatRequest, TranscriptionRequest

CHAT_REQUEST = ChatRequest(prompt="", images=(), low_detail=False, output_len=4)


def test_metrics_of_known_timings():
    first_response = Response(chunk_times=[1.0, 2.0, 4.0], prompt_tokens=10, output_tokens=4)
    second_response = Response(chunk_times=[4.0, 7.0], prompt_tokens=20, output_tokens=2)
    transcribed = TranscriptionRequest(b"", duration_seconds=25)
    rejected = TranscriptionRequest(b"", duration_seconds=99)
    metrics = calculate_metrics(
        [
            RequestResult(CHAT_REQUEST, start_time=0.0, end_time=4.0, response=first_response),
            RequestResult(CHAT_REQUEST, start_time=1.0, end_time=7.0, response=second_response),
            RequestResult(transcribed, start_time=2.0, end_time=3.0, response=Response()),
            RequestResult(rejected, start_time=2.0, end_time=10.0, response=BenchmarkError("no")),
        ]
    )
    assert metrics["completed"] == 3
    assert metrics["failed"] == 1
    assert metrics["errors"] == {"no": 1}
    assert metrics["duration_s"] == 10
    assert metrics["requests_per_s"] == 0.3
    assert metrics["prompt_tokens_per_s"] == 3
    assert metrics["output_tokens_per_s"] == 0.6
    assert metrics["audio_s_per_s"] == 2.5
    assert metrics["first_token_ms"] == pytest.approx({"p50": 2000, "p90": 2800, "p99": 2980, "max": 3000})
    assert metrics["token_gap_ms"]["p50"] == 2000
    assert metrics["time_per_token_ms"]["p50"] == 2000
    assert metrics["request_ms"]["p50"] == 4000


class FakeServer:
    """Answers every request after 20 ms, and records the peak number in flight."""

    def __init__(self):
        self.num_in_flight = 0
        self.peak_concurrency = 0

    async def send(self, _request):
        self.num_in_flight += 1
        self.peak_concurrency = max(self.peak_concurrency, self.num_in_flight)
        await asyncio.sleep(0.02)
        self.num_in_flight -= 1
        return Response()


async def run_load(server, config, num_requests):
    requests = [CHAT_REQUEST] * num_requests
    return await generate_load(server.send, requests, config, random.Random(0), on_done=lambda: None)


async def test_max_concurrency_limits_requests_in_flight():
    server = FakeServer()
    config = LoadConfig(max_concurrency=3, request_rate=None, timeout=30)
    results = await run_load(server, config, num_requests=10)
    assert server.peak_concurrency == 3
    assert len(results) == 10


async def test_request_rate_holds_when_the_server_is_slow():
    server = FakeServer()
    config = LoadConfig(max_concurrency=20, request_rate=10_000, timeout=30)
    results = await run_load(server, config, num_requests=400)
    assert server.peak_concurrency == 20
    assert results[-1].start_time - results[0].start_time == pytest.approx(0.04, rel=0.15)


async def test_timed_out_request_counts_as_failed():
    config = LoadConfig(max_concurrency=1, request_rate=None, timeout=0.001)
    [result] = await run_load(FakeServer(), config, num_requests=1)
    assert "no whole answer" in str(result.response)
