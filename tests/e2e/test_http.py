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
    assert response.json()["error"]["message"] == "Not Found"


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
