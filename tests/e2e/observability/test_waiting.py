"""A request that waits is counted, is kept alive, and is refused once it has waited too long."""

import contextlib
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from support import audio_files, image_files, prometheus
from support.charts import CHART, render
from support.chat_api import greedy_request, image_part, unread_request, user
from support.processes import eventually
from support.programs import require_program

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
WAITING = "vllm:num_requests_waiting"
RUNNING = "vllm:num_requests_running"


def picture_request(seed, **fields):
    return greedy_request(messages=[user(image_part(image_files.noise(seed)))], **fields)


def send_picture(server, seed):
    return server.http.post(CHAT, json=picture_request(seed))


def send_speech(server, seed):
    files = {"file": audio_files.saved(audio_files.warble(seed, 2))}
    return server.http.post("/v1/audio/transcriptions", data={"model": "speech"}, files=files)


@contextlib.contextmanager
def full_decoder(server):
    """Keeps the decoder's one place taken, by choices that go before any other request."""
    with unread_request(server, n=64, max_tokens=4000, ignore_eos=True, priority=-1):
        eventually(lambda: server.metric_total(RUNNING, stage="decoder"))
        yield


@pytest.mark.parametrize("send", [send_picture, send_speech])
def test_requests_that_wait_for_an_encoder_are_counted(server, stalled, send):
    with ThreadPoolExecutor() as pool, stalled("encoder"):
        responses = [pool.submit(send, server, seed) for seed in range(20, 23)]
        eventually(lambda: server.counters("decoder")["requests"])
        eventually(lambda: server.metric_total(WAITING) == 3)
    assert {response.result().status_code for response in responses} <= {200, 429}
    eventually(lambda: server.metric_total(WAITING) == server.metric_total(RUNNING) == 0)


def test_a_request_that_cannot_start_is_refused_in_time(server):
    with full_decoder(server), ThreadPoolExecutor() as pool:
        whole = pool.submit(server.http.post, CHAT, json=greedy_request())
        streamed = pool.submit(server.http.post, CHAT, json=greedy_request(stream=True))
        eventually(lambda: server.metric_total(WAITING) + server.metric_total(RUNNING) == 64 + 2)
        whole = whole.result()
        streamed = streamed.result()
    assert whole.status_code == 429
    assert "--max-queue-time" in whole.json()["error"]["message"]
    assert int(whole.headers["retry-after"]) > 0
    assert whole.headers["server-timing"].startswith("total;")
    # The keep-alives have begun the response, so its refusal is an event.
    assert streamed.text.startswith(": keep-alive\n\n: keep-alive\n\n")
    assert "--max-queue-time" in json.loads(re.search("data: (.*)", streamed.text)[1])["error"]["message"]


def test_a_client_reads_past_keepalives(server, stalled):
    request = picture_request(24)
    with stalled("encoder"):
        # This returns once the first keep-alive has begun the response.
        stream = server.openai.chat.completions.create(**request, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text == server.openai.chat.completions.create(**request).choices[0].message.content


def test_an_early_refusal_of_a_stream_has_its_status(server):
    body = greedy_request(messages=[user("word " * 5000)], stream=True)
    assert server.http.post(CHAT, json=body).status_code == 400


def test_the_charts_queries_see_overload_in_prometheus(server, tmp_path):
    rules = render({"prometheusRule": {"enabled": True}})["PrometheusRule", "triptych"]["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    subprocess.run([require_program("promtool"), "check", "rules", tmp_path / "rules.yaml"], check=True)
    alerts = {rule["alert"]: rule["expr"] for rule in rules["groups"][0]["rules"]}

    def adapter_query(metric):
        adapter_rules = yaml.safe_load((CHART / "files/prometheus-adapter.yaml").read_text())["rules"][
            "custom"
        ]
        [query] = [rule["metricsQuery"] for rule in adapter_rules if metric in rule["seriesQuery"]]
        fields = {"Series": metric, "GroupBy": "pod", "LabelMatchers": 'namespace="default"'}
        return re.sub(r"<<\.(\w+)>>", lambda match: fields[match[1]], query)

    with prometheus.scraping(server, tmp_path, namespace="default", pod="triptych-0") as query:
        send_picture(server, 25)
        eventually(lambda: query(adapter_query(WAITING)) == [0])
        with full_decoder(server):
            eventually(
                lambda: server.http.post(CHAT, json=greedy_request()) and query(alerts["TriptychOverloaded"])
            )
            assert query(adapter_query(WAITING))[0] > 1
            assert query(adapter_query("triptych_requests_in_flight"))[0] > 0
        assert len(query(adapter_query("triptych_encoder_backlog"))) == 1
        assert [name for name, expression in alerts.items() if query(expression)] == ["TriptychOverloaded"]
        exposition = server.http.get("/metrics").text
        for name in re.findall(r"([\w:]+)\{", " ".join(alerts.values())):
            assert name.removesuffix("_bucket") in exposition
