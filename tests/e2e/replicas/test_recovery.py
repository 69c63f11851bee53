"""The launcher restarts a service that dies or freezes, and requests carry on meanwhile."""

import json
import re
import signal
import time

import psutil
import pytest

from support import image_files
from support.chaos import LONG_ARRAY_SCHEMA
from support.chat_api import chat, image_part, join_deltas_by_choice, user
from support.collector import traceparent
from support.processes import eventually

pytestmark = pytest.mark.slow


def test_restarted_encoders_find_their_embeddings_on_disk(server):
    images = [image_part(image_files.noise(seed)) for seed in range(100, 120)]
    for image in images:
        chat(server, messages=[user("Before", image)], max_tokens=2)
    for encoder in server.service_processes("encoder"):
        encoder.kill()
    for image in images:
        chat(server, messages=[user("After", image)], max_tokens=2)
    # The restart has reset the counters.
    assert server.metric_total("triptych_encoder_tiles_total") == 0
    assert server.metric_total("triptych_encoder_cache_lookups_total", result="disk") == len(images)


def test_pausing_the_whole_server_for_longer_than_the_step_timeout_restarts_nothing(server):
    services = server.process.children()
    try:
        for process in services:
            process.suspend()
        # The launcher reads the last heartbeats before it stops, and looks for more before any can come.
        time.sleep(0.5)
        server.process.suspend()
        time.sleep(6)
        server.process.resume()
        time.sleep(0.5)
        assert {process.status() for process in services} == {psutil.STATUS_STOPPED}
    finally:
        for process in (server.process, *server.process.children()):
            process.resume()
    eventually(server.is_healthy)
    assert chat(server).usage.completion_tokens


@pytest.mark.parametrize(
    ("fault", "log_message", "options"),
    [
        (signal.SIGKILL, "was killed", {"n": 2, "frequency_penalty": 1, "extra_body": {"ignore_eos": True}}),
        (
            signal.SIGSTOP,
            "is frozen",
            {"extra_body": {"guided_json": LONG_ARRAY_SCHEMA | {"minItems": 400, "maxItems": 400}}},
        ),
    ],
    ids=["killed", "frozen"],
)
def test_stream_resumes_with_the_same_text_when_both_decoders_fail(
    server, collector, fault, log_message, options
):
    def fail_both_decoders():
        for decoder in server.service_processes("decoder"):
            decoder.send_signal(fault)

    messages = [user("Hello", image_part(image_files.noise(50)))]
    request = {
        "messages": messages,
        "stream": True,
        "temperature": 1,
        "seed": 1,
        "max_tokens": 1500,
    } | options
    expected = join_deltas_by_choice(chat(server, **request))

    log_start = len(server.output)
    trace_id = f"{fault:032x}"
    chunks = chat(server, **request, extra_headers=traceparent(trace_id))
    assert join_deltas_by_choice(chunks, interrupt=fail_both_decoders) == expected

    collector.wait_for_spans(trace_id, ["failover"])
    assert log_message in server.output[log_start:]
    records = [json.loads(line) for line in server.output.splitlines() if not line.startswith("Ready")]
    assert any(record.get("trace_id") == trace_id and "resuming" in record["message"] for record in records)


def test_service_that_keeps_dying_is_restarted_with_exponential_backoff(server):
    def restart_delays():
        return re.findall(r"the gateway was .* again in (\S+) s", server.output)

    for num_kills in (1, 2, 3):
        [gateway] = eventually(lambda: server.service_processes("gateway"))
        gateway.kill()
        eventually(lambda num_kills=num_kills: len(restart_delays()) == num_kills)
    eventually(server.is_healthy)
    assert restart_delays() == ["0.5", "1", "2"]
