"""--max-request-bytes, --max-json-depth and --max-queued-bytes."""

import contextlib
import http.client
import json
import time

import grpc
import pytest

from support.chat_api import greedy_request, user
from support.processes import eventually

CHAT_PATH = "/v1/chat/completions"


def test_max_request_bytes_applies_to_rest_and_grpc(server):
    large_text = "x" * 2**20
    assert server.post(CHAT_PATH, json={"messages": [user(large_text)]}).status_code == 413
    chunked_body = iter([b" " * 2**16] * 17)
    assert server.post(CHAT_PATH, content=chunked_body).status_code == 413
    with server.client() as client, pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        list(client.generate(large_text))


def test_max_json_depth_applies_to_rest_and_grpc(server):
    nested = json.loads("[" * 65 + "]" * 65)
    response = server.post(CHAT_PATH, json=greedy_request(metadata=nested))
    assert "--max-json-depth" in response.json()["error"]["message"]
    with server.client() as client, pytest.raises(grpc.RpcError, match="--max-json-depth"):
        list(client.generate("Hello", structured_output={"json_schema": json.dumps({"const": nested})}))


def test_partly_sent_body_counts_against_max_queued_bytes_until_it_disconnects(server):
    def post_200_kb():
        # Once admitted, this request gets a 404 for its model name.
        return server.post("/tokenize", json={"prompt": "Hi", "user": None, "model": "x" * 200_000})

    def rejection_beside_a_partly_sent_body():
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=server.ssl_context)
        with contextlib.closing(connection):
            headers = {"Authorization": f"Bearer {server.api_key}", "Content-Length": "1000000"}
            connection.request("POST", "/tokenize", b" " * 900_000, headers)
            # Whichever of the two bodies is read last is the one rejected.
            time.sleep(0.1)
            response = post_200_kb()
        return response if response.status_code == 429 else None

    assert eventually(rejection_beside_a_partly_sent_body).headers["retry-after"] == "1"
    eventually(lambda: post_200_kb().status_code == 404)
