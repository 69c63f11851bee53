"""Large answers arrive whole, and a request that would take too much work is refused before that work."""

import asyncio

import grpc
import pytest

from support import image_files
from support.chat_api import greedy_request, image_part, unread_request, user
from support.processes import eventually
from triptych.client import message
from triptych.core.errors import TooLarge
from triptych.core.limits import MAX_MESSAGE_PARTS
from triptych.core.settings import Settings
from triptych.gateway.generation import Generation
from triptych.gateway.remote_models import RemoteModels
from triptych.v1.inference_pb2 import GenerateRequest

LOGPROBS = {"n": 2, "max_tokens": 80, "temperature": 1, "seed": 1, "logprobs": True, "top_logprobs": 20}


def test_answer_written_in_pieces_has_the_logprobs_of_the_stream(pods):
    request = greedy_request(**LOGPROBS, extra_body={"ignore_eos": True})
    response = pods.openai.chat.completions.with_raw_response.create(**request)
    assert "content-length" not in response.headers

    streamed = [[], []]
    for chunk in pods.openai.chat.completions.create(**request, stream=True):
        [choice] = chunk.choices
        streamed[choice.index] += choice.logprobs.content if choice.logprobs else []
    assert [choice.logprobs.content for choice in response.parse().choices] == streamed


async def test_answer_too_large_to_hold_is_ended_with_advice_to_stream(pods, monkeypatch):
    monkeypatch.setattr("triptych.gateway.generation.MAX_RESPONSE_BYTES", 10_000)
    models = RemoteModels(Settings(tokenizer_address=(pods.address,)))
    watch = asyncio.create_task(models.replicas.watch())
    await models.wait_for_tokenizers(30)
    request = GenerateRequest(prompt={"text": "Hi"}, sampling={"logprobs": 20, "ignore_eos": True})
    with pytest.raises(TooLarge, match="must be streamed"):
        await Generation(models.find(None), [request], {}).collect()
    watch.cancel()


@pytest.mark.parametrize(
    ("path", "make_body", "param"),
    [
        ("/v1/chat/completions", lambda text: {"messages": [user(text)]}, "messages"),
        ("/v1/completions", lambda text: {"prompt": text}, "prompt"),
    ],
)
def test_short_text_of_many_tokens_is_refused_before_all_is_tokenized(pods, path, make_body, param):
    error = pods.http.post(path, json=make_body("🦩" * 300_000)).json()["error"]
    assert error["param"] == param
    assert "more than 262144 tokens, and the model's maximum context length is 4096" in error["message"]


def test_grpc_has_the_limits_of_rest(pods):
    with pods.client() as client:
        with pytest.raises(grpc.RpcError, match=f"limit of {MAX_MESSAGE_PARTS} parts"):
            list(client.generate([message("user", *["a"] * (MAX_MESSAGE_PARTS + 1))]))
        with pytest.raises(grpc.RpcError, match=r"logit_bias: .* 24 choices"):
            list(client.generate("Hi", n=24, logit_bias=dict.fromkeys(range(44_000), 1)))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["bad picture", "too much text", "hang-up", "hang-up in a stream"])
def test_large_request_that_fails_leaves_no_memory_behind(pods, ending):
    padding = bytes(30_000_000)

    def send_bad_picture():
        body = greedy_request(messages=[user(image_part(padding))])
        assert pods.http.post("/v1/chat/completions", json=body).status_code == 400

    def send_too_much_text():
        with pods.client() as client, pytest.raises(grpc.RpcError, match="of text"):
            list(client.generate("a" * 40_000_000))

    def hang_up():
        messages = [user(image_part(image_files.noise(0) + padding))]
        options = {"max_tokens": 2900, "ignore_eos": True, "stream": "stream" in ending}
        with unread_request(pods, messages=messages, **options):
            eventually(lambda: pods.counters("decoder")["running_requests"])
        eventually(pods.is_idle)

    send = {"bad picture": send_bad_picture, "too much text": send_too_much_text}.get(ending, hang_up)
    send()
    rss_before = {service: pods.rss_bytes(service) for service in ("gateway", "tokenizer")}
    for _ in range(6):
        send()
    growth = {service: pods.rss_bytes(service) - before for service, before in rss_before.items()}
    # Keeping the six requests would take 240 MB.
    assert max(growth.values()) < 130e6, growth
