"""API keys, TLS and CORS, and keeping secrets out of what the server writes."""

import subprocess

import grpc
import httpx
import openai
import pytest
import websockets.asyncio.client

from support.chat_api import greedy_request, user
from support.processes import eventually, grpc_health, run_triptych
from support.programs import require_program
from triptych.client import Client


def test_any_of_the_keys_is_accepted_and_no_other(server):
    assert server.openai_with_key(server.second_api_key).models.list().data[0].id == "model"
    for wrong_key in (server.api_key[:-1], server.api_key + "x"):
        with pytest.raises(openai.AuthenticationError):
            server.openai_with_key(wrong_key).chat.completions.create(**greedy_request())


@pytest.mark.parametrize(
    "path", ["/tokenize", "/llm/tokenize", "/detokenize", "/v1/completions", "/health/../tokenize"]
)
def test_route_needs_a_key(server, path):
    assert server.http.post(path, json={"prompt": "Hi"}).status_code == 401


async def test_websocket_needs_a_key(server):
    # The blocking client shares a TLS socket between two threads, and sometimes hangs after a refusal.
    with pytest.raises(websockets.InvalidStatus, match="401"):
        await websockets.asyncio.client.connect(
            f"wss://127.0.0.1:{server.port}/v1/realtime", ssl=server.ssl_context
        )


def test_grpc_needs_a_key_and_tls(server):
    def error_code(**credentials):
        with Client(server.address, **credentials) as client, pytest.raises(grpc.RpcError) as caught:
            list(client.generate("Hello"))
        return caught.value.code().name

    assert error_code(ca_file=server.ca_file) == "UNAUTHENTICATED"
    assert error_code(ca_file=server.ca_file, api_key="x") == "UNAUTHENTICATED"
    assert error_code(api_key=server.api_key) == "UNAVAILABLE"


def test_grpc_reflection_needs_a_key(server):
    def list_services(*flags):
        command = [require_program("grpcurl"), *flags, "-cacert", server.ca_file, server.address, "list"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert list_services().returncode != 0
    with_key = list_services("-H", f"authorization: Bearer {server.api_key}")
    assert with_key.returncode == 0
    assert "InferenceService" in with_key.stdout


def test_cli_takes_a_key_and_a_ca_file(server):
    flags = ["--address", server.address, "--ca-file", server.ca_file, "--api-key", server.api_key]
    assert run_triptych("ask", "Hello", *flags).returncode == 0


def test_health_needs_no_key(server):
    assert server.http.get("/health").status_code == 200


def test_health_ports_need_no_tls_and_serve_no_api(server):
    with httpx.Client(base_url=f"http://127.0.0.1:{server.health_port}") as plaintext:
        assert plaintext.get("/health").status_code == 200
        assert plaintext.get("/v1/models").status_code == 404

    address = f"127.0.0.1:{server.grpc_health_port}"
    assert grpc_health(address) == "SERVING"
    with (
        Client(address, api_key=server.api_key) as client,
        pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"),
    ):
        client.get_model()


def test_cors_allows_only_the_named_origin(server):
    def allowed_origin(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        response = server.http.options("/v1/chat/completions", headers=headers)
        return response.headers.get("access-control-allow-origin")

    assert allowed_origin("https://app.example") == "https://app.example"
    assert allowed_origin("https://other.example") is None


def test_prompts_and_keys_stay_out_of_logs_traces_and_command_lines(server, collector):
    secret = "whisperedword"
    path = f"/v1/chat/completions?key={server.api_key}"
    server.post(path, json={"messages": [user(secret)]})
    server.post(path, json={"messages": [user(secret)], "guided_regex": f"({secret}"})
    server.post(path, json={"messages": [{"role": secret, "content": secret}]})
    # Once the span of this last request has been exported, so have those of the others.
    server.post("/detokenize", json={"tokens": [1]})
    eventually(lambda: any("Detokenize" in span.name for span in collector.spans))

    command_lines = [" ".join(process.cmdline()) for process in server.process.children()]
    written = server.output + str(collector.spans) + str(command_lines)
    assert "InferenceService/Generate" in written
    assert secret not in written
    assert server.api_key not in written
