"""Services that are started apart report ready only while the stages that they need are usable."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from support import image_files
from support.chat_api import chat, image_part, user
from support.collector import EXPORT_PROMPTLY, TraceCollector
from support.processes import Pods, eventually, suspended
from triptych.client import image

pytestmark = pytest.mark.slow


def test_frozen_decoder_makes_the_server_unready_and_requests_wait_for_it(pods):
    with ThreadPoolExecutor(1) as pool, suspended(pods.commands["decoder"].process):
        eventually(lambda: not pods.is_healthy(), 15)
        waiting = pool.submit(chat, pods, max_tokens=1)
        eventually(lambda: pods.metric_values("triptych_requests_in_flight", stage="gateway") == [1])
    assert waiting.result().choices


def test_services_start_and_stop_in_any_order(tiny_idefics3, monkeypatch):
    with (
        TraceCollector() as collector,
        Pods(tiny_idefics3, tokenizer=["--failover-timeout", 1]) as pods,
        pods.client() as client,
    ):
        # This is the one test that sets up tracing through OpenTelemetry's variable instead of the flag.
        variables = EXPORT_PROMPTLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collector.address}"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

        # Without a decoder the server is unready, but it can encode.
        pods.start("gateway", "tokenizer", "encoder")
        pods.commands["encoder"].wait_for("serving on")
        pods.commands["tokenizer"].wait_for("waiting for the encoder and the decoder")

        def try_to_encode():
            with contextlib.suppress(grpc.RpcError):
                return client.encode(image(image_files.noise(0), detail="low"))
            return None

        assert eventually(try_to_encode).shape == (36, 48)
        assert pods.grpc_health("tokenizer") == "NOT_SERVING"
        assert not pods.is_healthy()

        # With one it answers, and the gateway starts a trace for a request that brings none.
        pods.start("decoder")
        eventually(pods.is_healthy, 120)
        messages = [user(image_part(image_files.noise(1)))]
        chat(pods, messages=messages, max_tokens=1)
        [root] = eventually(
            lambda: [span for span in collector.spans if span.name == "POST /v1/chat/completions"]
        )
        collector.wait_for_all_services(root.trace_id.hex())

        # When the only decoder is lost for good, a stream ends with an error that says so.
        chunks = chat(pods, messages=messages, stream=True, max_tokens=2900, extra_body={"ignore_eos": True})
        pods.commands["decoder"].process.kill()
        with pytest.raises(openai.APIError, match="the decoder is not reachable"):
            list(chunks)


def test_tokenizer_does_not_use_stages_that_have_other_weights(pods, tiny_llama):
    with Pods(tiny_llama) as llama:
        llama.ports["encoder"] = pods.ports["encoder"]
        llama.ports["decoder"] = pods.ports["decoder"]
        llama.start("tokenizer")
        llama.commands["tokenizer"].wait_for("has the revision")
        assert llama.grpc_health("tokenizer") == "NOT_SERVING"
