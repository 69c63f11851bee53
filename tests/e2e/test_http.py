"""What the gateway does for every route: request ids, protocol upgrades, docs and malformed bodies."""

import contextlib
import http.client
import json

import pytest

from support.chat_api import greedy_request

JSON_CONTENT = {"Content-Type": "application/json"}


def test_request_keeps_its_id_or_is_given_one(pods):
    def header_and_completion_id(headers):
        completions = pods.openai.chat.completions.with_raw_response
        response = completions.create(**greedy_request(), extra_headers=headers)
        return response.headers["x-request-id"], response.parse().id

    assert header_and_completion_id({"X-Request-Id": "order-17"}) == ("order-17", "chatcmpl-order-17")
    assert header_and_completion_id({}) != header_and_completion_id({})


def test_unknown_route_has_a_request_id_and_an_openai_error(pods):
    response = pods.http.get("/nowhere")
    assert response.headers["x-request-id"]
    assert response.json()["error"]["message"].startswith("there is no route GET '/nowhere'")


def test_upgrade_to_http2_is_ignored(pods):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert pods.http.post("/tokenize", json={"prompt": "Hi"}, headers=headers).json()["count"] == 1


def test_docs_and_openapi_document_are_served(pods):
    assert "/openapi.json" in pods.http.get("/docs").text
    assert "/v1/chat/completions" in pods.http.get("/openapi.json").json()["paths"]


def test_cors_is_off_by_default(pods):
    response = pods.http.get("/v1/models", headers={"Origin": "https://app.example"})
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    ("body", "problem"),
    [(b"{", "not JSON"), (b"[]", "must be a JSON object"), (b"[" * 100_000, "")],
    ids=["truncated", "array", "deeply nested"],
)
def test_body_that_is_not_a_json_object_is_rejected(pods, body, problem):
    response = pods.http.post("/v1/chat/completions", content=body, headers=JSON_CONTENT)
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]


def test_oversized_body_is_rejected_before_it_is_sent(pods):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", pods.port, timeout=30)) as connection:
        headers = JSON_CONTENT | {"Content-Length": str(2**30)}
        connection.request("POST", "/v1/chat/completions", headers=headers)
        response = connection.getresponse()
        assert response.status == 413
        assert "128 MiB" in json.load(response)["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_large_body_is_read_as_a_small_one_is(pods, encoding):
    def tokenize(padding):
        body = json.dumps({"prompt": 'Hi 🦩\n"é'}, ensure_ascii=False) + padding
        return pods.http.post("/tokenize", content=body.encode(encoding), headers=JSON_CONTENT).json()

    assert tokenize(" " * 9_000_000)["tokens"] == tokenize("")["tokens"]


def test_body_in_chunks_of_one_byte_is_read_whole(pods):
    body = json.dumps({"prompt": " word" * 4000}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", pods.port, timeout=30)) as connection:
        # The second request shows that the connection reads on after its pauses.
        for _ in range(2):
            connection.request("POST", "/tokenize", chunks, JSON_CONTENT | {"Transfer-Encoding": "chunked"})
            assert json.load(connection.getresponse())["count"] == 4000
