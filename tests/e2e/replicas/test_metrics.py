"""/metrics, which gathers the metrics of every process, and the Grafana dashboard that reads them."""

import json
import subprocess

import pytest

from support import image_files, prometheus
from support.charts import CHART
from support.chat_api import chat, image_part, user
from support.processes import eventually
from support.programs import require_program

DASHBOARD = CHART / "files/grafana-dashboard.json"


@pytest.fixture
def used_server(server):
    """The server after a valid and an invalid request, since some series appear only once they count."""
    chat(server, messages=[user("Hello", image_part(image_files.noise(60)))])
    assert server.http.post("/v1/completions", json={"prompt": ""}).status_code == 400
    return server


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
def test_prometheus_answers_every_query_of_the_dashboard(used_server, tmp_path):
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) > 12
    with prometheus.scraping(used_server, tmp_path) as run_query:
        for query in queries:
            filled = query.replace("$__rate_interval", "1m").replace("$model", ".*")
            eventually(lambda filled=filled: run_query(filled))
