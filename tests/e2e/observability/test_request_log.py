"""Each request gets one line in the log, without its text."""

import json

import grpc
import pytest

from support import image_files
from support.chat_api import greedy_request, image_part, user
from support.collector import traceparent
from support.processes import eventually

SECRET = "hunter2"
CHAT = "/v1/chat/completions"


def request_lines(server):
    lines = [json.loads(line) for line in server.output.splitlines() if line.startswith("{")]
    return [line for line in lines if line["message"] == "request"]


def only_line(server, **fields):
    def find():
        return [line for line in request_lines(server) if fields.items() <= line.items()]

    eventually(find)
    # A second line would be written before the next request is answered.
    server.http.post("/tokenize", json={"model": "model", "prompt": "a"})
    [line] = find()
    assert SECRET not in server.output
    return line


def test_an_answered_request(server):
    body = greedy_request(messages=[user(SECRET, image_part(image_files.noise(1)))], ignore_eos=True)
    headers = {"x-request-id": "answered"} | traceparent("ab" * 16)
    usage = server.http.post(CHAT, json=body, headers=headers).json()["usage"]
    line = only_line(server, request_id="answered")
    expected = {
        "trace_id": "ab" * 16,
        "route": f"POST {CHAT}",
        "model": "model",
        "status": 200,
        "prompt_tokens": usage["prompt_tokens"],
        "output_tokens": 12,
        "encoder_items": 1,
    }
    assert {name: line.get(name) for name in expected} == expected
    assert {"preprocess_ms", "prefill_ms", "decode_ms", "total_ms"} <= line.keys()


@pytest.mark.parametrize(
    ("name", "path", "fields", "status", "cause"),
    [
        ("by-gateway", CHAT, {"temperature": SECRET}, 400, "temperature"),
        ("by-tokenizer", CHAT, {"messages": [user(f"{SECRET} " * 4000)]}, 400, "context"),
        ("bad-picture", CHAT, {"messages": [user(image_part(SECRET.encode()))]}, 400, "messages"),
        ("no-model", CHAT, {"model": SECRET}, 404, "not served"),
        ("no-route", "/v1/chat", {}, 404, "/v1/chat"),
    ],
)
def test_a_refused_request(server, name, path, fields, status, cause):
    server.http.post(path, json=greedy_request(**fields), headers={"x-request-id": name})
    line = only_line(server, request_id=name)
    assert line["status"] == status
    assert cause in line["error"]


@pytest.mark.slow
def test_a_picture_that_was_never_encoded_is_no_cache_hit(server, stalled):
    body = greedy_request(messages=[user(image_part(image_files.noise(2)))])
    with stalled("encoder"):
        server.http.post(CHAT, json=body, headers={"x-request-id": "late"})
    line = only_line(server, request_id="late")
    assert (line["status"], line["encoder_items"], line.get("encoder_cache_hits")) == (429, 1, None)


def test_an_abandoned_request(server):
    body = greedy_request(stream=True, max_tokens=3000, ignore_eos=True)
    with server.http.stream("POST", CHAT, json=body, headers={"x-request-id": "left"}) as response:
        next(response.iter_lines())
    line = only_line(server, request_id="left")
    assert line["status"] == 499
    assert 0 < line["output_tokens"] < 3000


def test_grpc_calls(server):
    route = "InferenceService/Generate"
    with server.client() as client:
        list(client.with_options(request_id="grpc").generate(SECRET, max_tokens=3, ignore_eos=True))
        with pytest.raises(grpc.RpcError):
            list(client.generate(SECRET, temperature=-1))
    assert only_line(server, request_id="grpc", route=route, status="OK")["output_tokens"] == 3
    assert "temperature" in only_line(server, route=route, status="INVALID_ARGUMENT")["error"]


def test_probes_are_not_logged(server):
    assert server.is_healthy()
    server.http.get("/version", headers={"x-request-id": "version"})
    only_line(server, request_id="version")
    assert not [line for line in request_lines(server) if "health" in line["route"].lower()]


def test_an_unknown_route_is_named_with_those_that_exist(server):
    message = server.http.post("/v1/chat").json()["error"]["message"]
    assert "POST /v1/chat" in message
    assert "/v1/audio/transcriptions" in message


def test_the_python_client_sends_an_id_and_a_trace_context(server):
    with server.client() as client:
        traced = client.with_options(request_id="mine", trace_context=traceparent("cd" * 16))
        deltas = traced.generate([{"role": "user", "content": "Hi"}], structured_output={"choice": ["yes"]})
        assert "".join(delta.text for delta in deltas) == "yes"
        client.tokenize("Hi")
    assert only_line(server, request_id="mine")["trace_id"] == "cd" * 16
