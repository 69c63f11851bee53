"""Real processes start from a busy mock hub, show no secret, and start again without the hub."""

import shutil

import pytest

from support.hub import MODEL, MockHub, shard_by_stage
from support.processes import Command, Serve, fake_hub, free_port

pytestmark = pytest.mark.slow

SECRET = "hunter2"


def test_first_start_is_retried_and_shows_no_secret(tiny_llama, tmp_path):
    busy = (429, {"Retry-After": "0"})
    hub = MockHub(tiny_llama, faults={kind: [busy] for kind in ("lookup", "header", "weights")})
    with fake_hub(hub.handler_class()) as variables:
        url = variables["HF_ENDPOINT"].replace("//", f"//user:{SECRET}@")
        variables |= {
            "HF_ENDPOINT": url,
            "HF_TOKEN": SECRET,
            "TRIPTYCH_API_KEY": SECRET,
            "TRIPTYCH_MEDIA_PROXY": url,
            # The mock is no gRPC collector, so each export fails with a log line.
            "TRIPTYCH_OTLP_TRACES_ENDPOINT": url.removeprefix("http://"),
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization: Bearer {SECRET}",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
        }
        with Serve(MODEL, "--download-dir", tmp_path, "--log-level", "debug", env=variables) as server:
            body = {"model": MODEL, "prompt": "Hello", "max_tokens": 1}
            headers = {"Authorization": f"Bearer {SECRET}"}
            assert server.http.post("/v1/completions", json=body, headers=headers).is_success
            server.wait_for("traces to")
            command_lines = [child.cmdline() for child in server.process.children(recursive=True)]
    assert server.output.count("the hub answered 429") == 3
    assert "Header format invalid" in server.output
    assert [line for line in [*server.output.splitlines(), *map(str, command_lines)] if SECRET in line] == []


def test_the_ranks_of_a_decoder_need_only_its_shards(tiny_idefics3, tmp_path):
    hub = MockHub(shutil.copytree(tiny_idefics3, tmp_path / "repository"))
    shard_by_stage(hub.folder)
    port = free_port()
    flags = ["--download-dir", tmp_path / "cache", "--grpc-port", port, "-tp", 2]
    with (
        fake_hub(hub.handler_class()) as variables,
        Command("decoder", MODEL, *flags, env=variables) as decoder,
    ):
        decoder.wait_for("warming up")
    assert not [path for _, path in hub.requests if path.endswith("encoder.safetensors")]
