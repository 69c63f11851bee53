"""A trace follows a request across the processes of a real model."""

from support import image_files
from support.chat_api import chat, image_part, user
from support.collector import traceparent
from support.models import SMOLVLM
from support.processes import eventually


def test_one_request_is_one_trace_across_four_services(server, collector):
    trace_id = "ab" * 16
    # A new salt misses the prefix cache, so that the request reaches the encoder.
    chat(
        server,
        model=SMOLVLM,
        messages=[user(image_part(image_files.circle("red")), "Hello")],
        max_tokens=2,
        extra_body={"cache_salt": "traced"},
        extra_headers=traceparent(trace_id),
    )
    server_spans = collector.wait_for_all_services(trace_id)
    assert "POST /v1/chat/completions" in {span.name for span in server_spans}

    def callers_by_service():
        names = collector.service_names
        return {names[span.span_id]: names.get(span.parent_span_id) for span in server_spans}

    expected = {
        "triptych-gateway": None,
        "triptych-tokenizer": "triptych-gateway",
        "triptych-encoder": "triptych-tokenizer",
        "triptych-decoder": "triptych-tokenizer",
    }
    # A caller's own span may be exported after that of the service that it called.
    eventually(lambda: callers_by_service() == expected)


def test_health_and_status_probes_are_not_traced(server, collector):
    assert server.is_healthy()
    assert collector.spans
    for span in collector.spans:
        assert "health" not in span.name.lower()
        assert "GetStatus" not in span.name
