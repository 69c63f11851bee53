"""The log's fields, its flags, and the messages of a slow start."""

import asyncio
import logging
import time

import pytest

from triptych.core.settings import Settings
from triptych.telemetry import logs
from triptych.telemetry.timeline import Timeline
from triptych.tokenizer import request_stats


@pytest.mark.parametrize(
    ("flags", "over_http", "over_grpc"),
    [
        ({}, True, True),
        ({"enable_log_requests": False}, False, False),
        ({"disable_log_requests": True}, False, False),
        ({"disable_uvicorn_access_log": True}, False, True),
    ],
)
def test_vllm_flags_choose_the_requests_to_log(flags, over_http, over_grpc):
    settings = Settings(**flags)
    assert settings.logs_requests(over_http=True) == over_http
    assert settings.logs_requests(over_http=False) == over_grpc


def test_a_value_cannot_forge_a_field_or_a_line():
    assert logs._format_fields({"status": 200, "error": 'a\nb="c"'}) == r' status=200 error="a\nb=\"c\""'


def test_a_silent_start_repeats_what_it_is_doing(caplog, monkeypatch):
    monkeypatch.setattr(logs, "_PROGRESS_SECONDS", 0.02)
    caplog.set_level(logging.INFO)
    with logs.repeating_progress():
        logging.getLogger("kernels").info("compiling, once")
        time.sleep(0.3)
    assert "still at it after 0 s: compiling" in caplog.messages


async def test_statistics_are_logged_only_under_load(caplog, monkeypatch):
    monkeypatch.setattr(request_stats, "_STATS_SECONDS", 0.01)
    caplog.set_level(logging.INFO)
    state = request_stats.RequestStats()
    task = asyncio.create_task(state.log_stats(lambda: [{"used_blocks": 1, "blocks": 4}]))
    await asyncio.sleep(0.05)
    assert not caplog.records
    state.is_live_by_timeline[Timeline()] = False
    await asyncio.sleep(0.05)
    task.cancel()
    assert caplog.records[0].fields.items() >= {"waiting": 1, "running": 0, "kv_cache_usage": 0.25}.items()
