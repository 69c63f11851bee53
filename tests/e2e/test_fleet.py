"""`triptych serve` with two encoders and two decoders: routing, recovery, and what it shows of itself."""

import json
import signal
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from support import chaos, pictures
from support.collector import Collector
from support.processes import Command, Serve, eventually, free_port, image_part, samples, user
from support.programs import require_program

DASHBOARD = Path(__file__).parents[2] / "helm/grafana-dashboard.json"
LONG = {"model": "model", "seed": 1, "max_tokens": 1500, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def fleet(tiny_idefics3, tmp_path_factory, kv_bytes):
    with Collector() as collector:
        flags = f"""--served-model-name model --encoder-replicas 2 --decoder-replicas 2
            --encoder-cache-dir {tmp_path_factory.mktemp("embeddings")}
            --kv-cache-memory-bytes {kv_bytes(3392)}
            --log-format json --step-timeout 5 --peer-timeout 1 --threads 1
            --otlp-traces-endpoint {collector.address}"""
        with Serve(tiny_idefics3, *flags.split(), env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as server:
            server.collector = collector
            yield server


@pytest.fixture
def server(fleet):
    yield fleet
    eventually(lambda: total(fleet, "triptych_usable_replicas") == 4, 120)
    assert "Traceback" not in fleet.output


def values(server, name, **labels):
    return [
        each.value
        for each in samples(server.http.get("/metrics").text, name)
        if labels.items() <= each.labels.items()
    ]


def total(server, name, **labels):
    return sum(values(server, name, **labels))


def ask(server, *parts, **options):
    return server.openai.chat.completions.create(
        **{"model": "model", "max_tokens": 2} | options, messages=[user(*parts)]
    )


def gather(chunks, midway=None):
    texts = {}
    for count, chunk in enumerate(chunks):
        texts[chunk.choices[0].index] = texts.get(chunk.choices[0].index, "") + (
            chunk.choices[0].delta.content or ""
        )
        if midway and count == 8:
            midway()
    return texts


def spans_of(server, trace_id, last):
    def arrived():
        spans = [span for _, span in server.collector.spans if span.trace_id.hex() == trace_id]
        return set(last) <= {span.name for span in spans} and spans

    return eventually(arrived)


def traced(trace_id):
    return {"extra_headers": {"traceparent": f"00-{trace_id}-{'cd' * 8}-01"}}


def test_the_fleet_encodes_a_picture_once_and_remembers_it_through_a_restart(server):
    parts, before = (
        [image_part(pictures.noise(seed)) for seed in range(20)],
        values(server, "triptych_encoder_tiles_total"),
    )
    for question in ("One", "Two"):
        for part in parts:
            ask(server, question, part)
    tiles = [
        new - old for old, new in zip(before, values(server, "triptych_encoder_tiles_total"), strict=True)
    ]
    assert (sum(tiles), min(tiles) > 0) == (20, True)
    for encoder in server.children("encoder"):
        encoder.kill()
    for part in parts:
        ask(server, "Three", part)
    assert total(server, "triptych_encoder_tiles_total") == 0
    assert total(server, "triptych_encoder_cache_lookups_total", result="disk") == 20


def test_a_server_paused_for_longer_than_the_step_timeout_keeps_its_children(server):
    children = server.process.children()
    try:
        for each in children:
            each.suspend()
        # The launcher hears the last beats before it stops, and looks for more before any can come.
        time.sleep(0.5)
        server.process.suspend()
        time.sleep(6)
        server.process.resume()
        time.sleep(0.5)
        assert [each.status() for each in children] == ["stopped"] * len(children)
    finally:
        for each in (server.process, *server.process.children()):
            each.resume()
    eventually(lambda: server.http.get("/health").is_success)
    assert ask(server, "Hello").usage.completion_tokens


def test_a_prompt_finds_its_cached_beginning(server):
    for index in range(6):
        cached = [
            ask(server, f"{index}" + " word" * 150, end).usage.prompt_tokens_details.cached_tokens
            for end in "ab"
        ]
        assert cached[0] == 0 and cached[1] >= 128


@pytest.mark.parametrize(
    ("options", "harm"),
    [
        (LONG | {"n": 2, "frequency_penalty": 1}, signal.SIGKILL),
        (
            LONG | {"extra_body": {"guided_json": chaos.SCHEMA | {"minItems": 400, "maxItems": 400}}},
            signal.SIGSTOP,
        ),
    ],
    ids=["killed", "frozen"],
)
def test_a_stream_goes_on_with_the_same_text(server, options, harm):
    def strike():
        for decoder in server.children("decoder"):
            decoder.send_signal(harm)

    question, trace_id = ("Hello", image_part(pictures.noise(50))), f"{harm:032x}"
    expected = gather(ask(server, *question, stream=True, **options))
    assert gather(ask(server, *question, stream=True, **options, **traced(trace_id)), strike) == expected
    assert spans_of(server, trace_id, ["failover"])
    assert ("is frozen" if harm == signal.SIGSTOP else "was killed") in server.output
    lines = [json.loads(line) for line in server.output.splitlines() if not line.startswith("Ready")]
    assert any(line.get("trace_id") == trace_id and "resuming" in line["message"] for line in lines)


def test_a_trace_has_every_phase_and_the_genai_names(server):
    ask(
        server,
        "Hi",
        image_part(pictures.noise(51)),
        **LONG | {"max_tokens": 700},
        n=12,
        temperature=0.5,
        **traced("ab" * 16),
    )
    phases = ["read image", "tokenize", "preprocess", "queue", "prefill", "decode", "preempted", "chat model"]
    spans = spans_of(server, "ab" * 16, phases)
    attributes = [
        {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}
        for span in spans
    ]
    [request] = [each for each in attributes if "gen_ai.usage.output_tokens" in each]
    assert (
        request.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "triptych",
            "gen_ai.request.model": "model",
            "gen_ai.request.temperature": 0.5,
            "gen_ai.usage.output_tokens": 12 * 700,
        }.items()
    )
    assert {each.get("triptych.encoder.cache_hit") for each in attributes} == {None, False, True}


def test_the_counters_count(server):
    names = (
        "vllm:generation_tokens_total",
        "vllm:prompt_tokens_total",
        "vllm:inter_token_latency_seconds_count",
    )
    before = [total(server, name, model_name="model") for name in names]
    usage = ask(server, "Hello", **LONG | {"max_tokens": 9}, n=2).usage
    after = [total(server, name, model_name="model") for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [18, usage.prompt_tokens, 16]


def test_promtool_objects_only_to_vllms_colons(server):
    command = [require_program("promtool"), "check", "metrics"]
    run = subprocess.run(
        command, input=server.http.get("/metrics").text, capture_output=True, text=True, check=False
    )
    assert {line.partition(" ")[2] for line in run.stderr.splitlines()} == {
        "metric names should not contain ':'"
    }


def test_prometheus_answers_every_query_of_the_dashboard(server, tmp_path):
    scrape = {
        "job_name": "triptych",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    queries = [
        target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]
    ]
    assert len(queries) > 12
    address = f"127.0.0.1:{free_port()}"
    server.http.post("/v1/completions", json={"prompt": ""})

    def answers(query):
        query = query.replace("$__rate_interval", "1m").replace("$model", ".*")
        return httpx.get(f"http://{address}/api/v1/query", params={"query": query}).json()["data"]["result"]

    with Command(
        f"--web.listen-address={address}",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        program=require_program("prometheus"),
        cwd=tmp_path,
    ) as running:
        running.wait_for("ready to receive")
        for query in queries:
            eventually(lambda query=query: answers(query), 30)


def test_a_child_that_keeps_dying_is_started_ever_later(server):
    for _ in range(3):
        eventually(lambda: server.children("gateway"))[0].kill()
        time.sleep(0.2)
    eventually(server.is_healthy)
    delays = [
        line.split("again in ")[1].split()[0]
        for line in server.output.splitlines()
        if "the gateway was" in line
    ]
    assert delays == ["0.5", "1", "2"]


def test_sigterm_lets_a_stream_finish(fleet):
    expected = gather(ask(fleet, "Hello", stream=True, **LONG, n=2))
    children = fleet.process.children()
    assert gather(ask(fleet, "Hello", stream=True, **LONG, n=2), fleet.process.terminate) == expected
    assert fleet.process.wait(30) == 0
    assert not any(each.is_running() for each in children)
