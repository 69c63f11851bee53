"""/metrics, which gathers the metrics of every process, and the Grafana dashboard that reads them."""

import json
import subprocess
from pathlib import Path

import httpx
import pytest

from support import image_files
from support.chat_api import chat, image_part, user
from support.processes import Command, eventually, free_port
from support.programs import require_program

DASHBOARD = Path(__file__).parents[3] / "helm/grafana-dashboard.json"


@pytest.fixture
def used_server(server):
    """The server after a valid and an invalid request, since some series appear only once they count."""
    chat(server, messages=[user("Hello", image_part(image_files.noise(60)))])
    assert server.http.post("/v1/completions", json={"prompt": ""}).status_code == 400
    return server


@pytest.fixture
def prometheus_url(used_server, tmp_path):
    """The URL of a real Prometheus that scrapes the server every second."""
    scrape_config = {
        "job_name": "triptych",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{used_server.port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape_config]}))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--web.listen-address={address} --config.file=prometheus.yml --storage.tsdb.path=data"
    with Command(*flags.split(), program=require_program("prometheus"), cwd=tmp_path) as prometheus:
        prometheus.wait_for("ready to receive")
        yield f"http://{address}"


def test_token_counters(server):
    names = [
        "vllm:prompt_tokens_total",
        "vllm:generation_tokens_total",
        "vllm:inter_token_latency_seconds_count",
    ]
    before = {name: server.metric_total(name, model_name="model") for name in names}
    usage = chat(server, n=2, max_tokens=9, temperature=1, seed=1, extra_body={"ignore_eos": True}).usage
    increase = {name: server.metric_total(name, model_name="model") - before[name] for name in names}
    assert increase == {
        "vllm:prompt_tokens_total": usage.prompt_tokens,
        "vllm:generation_tokens_total": 2 * 9,
        "vllm:inter_token_latency_seconds_count": 2 * 8,
    }


def test_promtool_objects_only_to_the_colons_in_vllm_names(used_server):
    command = [require_program("promtool"), "check", "metrics"]
    exposition = used_server.http.get("/metrics").text
    result = subprocess.run(command, input=exposition, capture_output=True, text=True, check=False)
    complaints = {line.partition(" ")[2] for line in result.stderr.splitlines()}
    assert complaints == {"metric names should not contain ':'"}


@pytest.mark.slow
def test_prometheus_answers_every_query_of_the_dashboard(prometheus_url):
    def run_query(query):
        query = query.replace("$__rate_interval", "1m").replace("$model", ".*")
        return httpx.get(f"{prometheus_url}/api/v1/query", params={"query": query}).json()["data"]["result"]

    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) > 12
    for query in queries:
        eventually(lambda query=query: run_query(query))
