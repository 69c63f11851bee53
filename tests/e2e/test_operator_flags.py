"""One server with keys, TLS, small limits, a proxy's path, and a template of the Hermes kind."""

import http.client
import json
import ssl
import subprocess
import time
from contextlib import closing

import grpc
import httpx
import openai
import pytest
import trustme
import websockets.sync.client
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from transformers import AutoTokenizer

from support import models
from support.collector import Collector
from support.processes import Command, Serve, eventually, free_port, user
from support.programs import require_program
from support.templates import HERMES
from triptych.client import Client

KEY, SECOND_KEY, ORIGIN = "key-93ad1f", "key-70b2c4", "https://app.example"
CALL_TOKEN = 49152
HELLO = {"model": "model", "messages": [user("Hello")]}
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": SWITCH, "strict": True}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = models.save_tiny_llama(tmp_path_factory.mktemp("guarded"), vocab_size=49160)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)
    (folder / "hermes.txt").write_text(HERMES, "utf-8-sig", newline="\r\n")
    (authority := trustme.CA()).cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    health = free_port()
    with Collector() as collector:
        flags = f"""--served-model-name model --api-key {KEY} {SECOND_KEY} --ssl-certfile {folder}/server.pem
            --health-port {health} --grpc-health-port {health + 1} --root-path /llm --allowed-origins {ORIGIN}
            --max-request-bytes 1MiB --max-queued-bytes 1MiB --chat-template {folder}/hermes.txt
            --override-generation-config {{"temperature":0,"max_new_tokens":70}} --generation-config vllm
            --enable-auto-tool-choice --tool-call-parser hermes --trust-remote-code -tp 1 --log-level debug
            --otlp-traces-endpoint {collector.address}"""
        with Serve(folder, *flags.split(), env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as running:
            running.ca_file, running.health_port, running.collector = folder / "ca.pem", health, collector
            running.tls = ssl.create_default_context(cafile=running.ca_file)
            running.url = running.url.replace("http:", "https:")
            running.http = httpx.Client(base_url=running.url, verify=running.tls)
            running.openai = rest(running, KEY)
            yield running


def rest(server, key):
    transport = openai.DefaultHttpxClient(verify=server.tls)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=transport)


def post(server, path="/v1/chat/completions", **body):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    return server.http.post(path, headers=headers, **body)


def test_rest_and_websockets_need_a_key(server):
    assert rest(server, SECOND_KEY).models.list().data[0].id == "model"
    for wrong in (KEY[:-1], KEY + "x"):
        with pytest.raises(openai.AuthenticationError):
            rest(server, wrong).chat.completions.create(**HELLO)
    for path in ("/tokenize", "/llm/tokenize", "/detokenize", "/v1/completions", "/health/../tokenize"):
        assert server.http.post(path, json={"prompt": "Hi"}).status_code == 401
    with pytest.raises(websockets.InvalidStatus, match="401"):
        websockets.sync.client.connect(f"wss://127.0.0.1:{server.port}/v1/realtime", ssl=server.tls)


def test_grpc_needs_a_key_and_tls(server):
    def code(**access):
        with Client(server.address, **access) as client, pytest.raises(grpc.RpcError) as caught:
            list(client.generate("Hello"))
        return caught.value.code().name

    assert code(ca_file=server.ca_file) == code(ca_file=server.ca_file, api_key="x") == "UNAUTHENTICATED"
    assert code(api_key=KEY) == "UNAVAILABLE"
    listing = [require_program("grpcurl"), "-cacert", server.ca_file, server.address, "list"]
    assert subprocess.run(listing, capture_output=True, check=False).returncode
    listing[1:1] = ["-H", f"authorization: Bearer {KEY}"]
    assert b"InferenceService" in subprocess.run(listing, capture_output=True, check=True).stdout
    access = ["--address", server.address, "--ca-file", server.ca_file, "--api-key", KEY]
    with Command("ask", "Hello", *access) as asking:
        assert asking.process.wait(60) == 0


def test_probes_need_neither_and_their_ports_offer_nothing_else(server):
    assert server.http.get("/health").status_code == 200
    with httpx.Client(base_url=f"http://127.0.0.1:{server.health_port}") as plain:
        assert [plain.get(path).status_code for path in ("/health", "/v1/models")] == [200, 404]
    address = f"127.0.0.1:{server.health_port + 1}"
    with grpc.insecure_channel(address) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    with Client(address, api_key=KEY) as client, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        client.get_model()


def test_only_the_named_origin_may_call_from_a_browser(server):
    def allowed(origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        response = server.http.options("/v1/chat/completions", headers=asking | {"Origin": origin})
        return response.headers.get("access-control-allow-origin")

    assert (allowed(ORIGIN), allowed("https://other.example")) == (ORIGIN, None)


def test_routes_answer_with_and_without_the_root_path(server):
    assert "/llm/openapi.json" in server.http.get("/docs").text
    assert post(server, "/llm/tokenize", json={"prompt": "Hi"}).json()["count"] == 1


def test_the_operators_defaults_and_vllms_flags(server):
    answers = [server.openai.chat.completions.create(**HELLO, max_tokens=each) for each in (None, 500)]
    assert answers[0].choices == answers[1].choices
    assert answers[0].usage.completion_tokens == 70
    assert "--trust-remote-code is ignored" in server.output


def test_the_model_decides_whether_to_call(server):
    def answer(**options):
        return server.openai.chat.completions.create(**HELLO, tools=TOOLS, **options)

    assert answer().choices[0].message.tool_calls is None
    eager = {"logit_bias": {CALL_TOKEN: 100}, "parallel_tool_calls": False}
    choice = answer(**eager).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "light")
    assert list(json.loads(call.function.arguments)) == ["on"]
    deltas = [
        each for chunk in answer(**eager, stream=True) for each in chunk.choices[0].delta.tool_calls or ()
    ]
    assert [bool(delta.id) for delta in deltas] == [True] + [False] * (len(deltas) - 1)
    assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments
    assert answer(**eager, tool_choice="none").choices[0].message.tool_calls is None


def test_template_variables_are_passed_or_refused(server):
    def count(**variables):
        return post(server, "/tokenize", json=HELLO | {"chat_template_kwargs": variables}).json()

    assert count(enable_thinking=False)["count"] > count()["count"]
    assert count(chat_template="{{ 1 }}")["error"]["param"] == "chat_template_kwargs"


def test_limits_are_the_same_over_rest_and_grpc(server):
    large, deep = "x" * 2**20, json.loads("[" * 65 + "]" * 65)
    assert post(server, json={"messages": [user(large)]}).status_code == 413
    assert post(server, content=iter([b" " * 2**16] * 17)).status_code == 413
    assert "--max-json-depth" in post(server, json=HELLO | {"metadata": deep}).json()["error"]["message"]
    with Client(server.address, api_key=KEY, ca_file=server.ca_file) as client:
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            list(client.generate(large))
        with pytest.raises(grpc.RpcError, match="--max-json-depth"):
            list(client.generate("Hello", structured_output={"json_schema": json.dumps({"const": deep})}))


def test_bodies_that_fill_the_queue_turn_others_away_until_they_leave(server):
    def other():
        return post(server, "/tokenize", json={"prompt": "Hi", "user": None, "model": "x" * 200_000})

    def refusal_beside_a_half_sent_body():
        with closing(http.client.HTTPSConnection("127.0.0.1", server.port, context=server.tls)) as holder:
            headers = {"Authorization": f"Bearer {KEY}", "Content-Length": "1000000"}
            holder.request("POST", "/tokenize", b" " * 900_000, headers)
            # Whichever of the two is read last is the one refused.
            time.sleep(0.1)
            return response.headers if (response := other()).status_code == 429 else None

    assert eventually(refusal_beside_a_half_sent_body)["retry-after"] == "1"
    eventually(lambda: other().status_code == 404)


def test_prompts_and_keys_stay_out_of_logs_traces_and_command_lines(server):
    secret = "whisperedword"
    for changes in ({}, {"guided_regex": f"({secret}"}, {"messages": [{"role": secret, "content": secret}]}):
        post(server, f"/v1/chat/completions?key={KEY}", json={"messages": [user(secret)]} | changes)
    post(server, "/detokenize", json={"tokens": [1]})
    eventually(lambda: any("Detokenize" in span.name for _, span in server.collector.spans))
    children = [" ".join(child.cmdline()) for child in server.process.children()]
    written = server.output + str(server.collector.spans) + str(children)
    assert "InferenceService/Generate" in written
    assert secret not in written
    assert KEY not in written
