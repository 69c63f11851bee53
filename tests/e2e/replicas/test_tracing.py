"""The spans and attributes of a request's trace."""

import pytest

from support import image_files
from support.chat_api import chat, image_part, user
from support.collector import attributes_of, traceparent

PHASES = [
    *("read image", "tokenize", "preprocess", "chat model"),
    *("encoder queue", "encode"),
    *("wait for encoder", "queue", "prefill", "decode"),
]


def send_traced(server, trace_id, *, image_seed, n, max_tokens):
    chat(
        server,
        messages=[user("Hi", image_part(image_files.noise(image_seed)))],
        n=n,
        max_tokens=max_tokens,
        temperature=0.5,
        seed=1,
        extra_body={"ignore_eos": True},
        extra_headers=traceparent(trace_id),
    )


def request_attributes(spans):
    """Returns the attributes of the one span that reports the request's usage."""
    [request] = [span for span in spans if "gen_ai.usage.output_tokens" in attributes_of(span)]
    return attributes_of(request)


def test_trace_has_every_phase_and_the_genai_attributes(server, collector):
    trace_id = "ab" * 16
    send_traced(server, trace_id, image_seed=51, n=2, max_tokens=5)
    attributes = request_attributes(collector.wait_for_spans(trace_id, PHASES))
    assert attributes["gen_ai.operation.name"] == "chat"
    assert attributes["gen_ai.provider.name"] == "triptych"
    assert attributes["gen_ai.request.model"] == "model"
    assert attributes["gen_ai.request.temperature"] == 0.5
    assert attributes["gen_ai.usage.output_tokens"] == 2 * 5


@pytest.mark.slow
def test_trace_shows_preemption_and_encoder_cache_hits(server, collector):
    trace_id = "ef" * 16
    # The twelve choices outgrow the two KV caches, so that some are preempted.
    send_traced(server, trace_id, image_seed=52, n=12, max_tokens=700)
    spans = collector.wait_for_spans(trace_id, [*PHASES, "preempted"])
    assert request_attributes(spans)["gen_ai.usage.output_tokens"] == 12 * 700
    cache_hits = {attributes_of(span).get("triptych.encoder.cache_hit") for span in spans}
    assert cache_hits == {None, False, True}
