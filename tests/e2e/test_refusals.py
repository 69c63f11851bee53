"""Bad requests get a true status that names the cause, and change nothing."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from google.rpc.error_details_pb2 import BadRequest
from grpc_status import rpc_status

from support import pictures
from support.processes import eventually, image_part, user
from triptych.client import audio, image, message
from triptych.internal.v1 import decoder_pb2, decoder_pb2_grpc
from triptych.v1 import inference_pb2, inference_pb2_grpc

HELLO = {"model": "model", "messages": [user("Hello")], "temperature": 0, "max_tokens": 5}


def content(*parts):
    return {"messages": [user("Hello", *parts)]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "other"}, 404, "model"),
        ({"logit_bias": {"49280": 1}}, 400, "logit_bias"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 2**40}, 400, "max_tokens"),
        ({"max_tokens": 4096}, 400, "max_tokens"),
        ({"stop": [""]}, 400, "stop"),
        ({"logit_bias": {"a": 1}}, 400, "logit_bias"),
        ({"messages": [{"role": "user", "content": None}]}, 400, "messages[0].content"),
        ({"n": 129}, 400, "n"),
        ({"n": 25}, 400, "n"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "messages[0].content"),
        (content("\ud800"), 400, "messages[0].content[1].text"),
        (content(" word" * 5000), 400, "messages"),
        (content("x" * 1_000_000), 400, "messages"),
        (content(*[image_part(pictures.plain("red"))] * 33), 400, "messages"),
        (content(image_part(pictures.noise(0)[:500])), 400, "messages[0].content[1]"),
        (
            content({"type": "image_url", "image_url": {"url": "file:///a.png"}}),
            400,
            "messages[0].content[1]",
        ),
        (content({"type": "video_url"}), 400, "messages[0].content[1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_openais_envelope_and_comes_before_any_stream(pods, changes, status, param, stream):
    before = pods.counters("encoder"), pods.counters("decoder")
    body = json.dumps(HELLO | changes | {"stream": stream})
    response = pods.http.post(
        "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert (pods.counters("encoder"), pods.counters("decoder")) == before


def test_bodies_that_are_not_requests(pods):
    for body, problem in [(b"{", "not JSON"), (b"[]", "must be a JSON object"), (b"[" * 100_000, "")]:
        response = pods.http.post(
            "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
        )
        assert response.status_code == 400
        assert problem in response.json()["error"]["message"]
    assert pods.http.get("/nowhere").json()["error"]["message"] == "Not Found"


def test_an_oversized_body_is_refused_before_it_is_sent(pods):
    connection = http.client.HTTPConnection("127.0.0.1", pods.port, timeout=30)
    connection.request(
        "POST",
        "/v1/chat/completions",
        headers={"Content-Length": str(2**30), "Content-Type": "application/json"},
    )
    response = connection.getresponse()
    assert response.status == 413
    assert "128 MiB" in json.load(response)["error"]["message"]
    connection.close()


def test_what_asks_for_nothing_is_accepted_and_an_alias_is_a_name(pods):
    harmless = {"n": 1, "presence_penalty": 0.0, "user": "someone", "tools": None, "model": "alias"}
    answers = [
        pods.openai.chat.completions.create(**HELLO | each).choices
        for each in ({}, harmless, {"temperature": 1e-30})
    ]
    assert answers[0] == answers[1] == answers[2]


def test_a_prompt_too_long_for_the_pool_is_refused_and_leaves_its_picture_unencoded(pods):
    picture, before = image_part(pictures.noise(100)), pods.counters("encoder")
    with pytest.raises(openai.BadRequestError, match="--kv-cache-memory-bytes allows 3072"):
        pods.openai.chat.completions.create(**HELLO | content(picture, " word" * 3500))
    assert pods.counters("encoder") == before
    usage = pods.openai.chat.completions.create(**HELLO | content(picture)).usage
    assert (usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (5, 0)
    assert pods.counters("encoder")["encoded_sequences"] == before["encoded_sequences"] + 1


def test_bad_requests_leave_a_running_stream_untouched(pods):
    options = HELLO | {"max_tokens": 300, "extra_body": {"ignore_eos": True}}
    expected = pods.openai.chat.completions.create(**options).choices[0].message.content
    stream = pods.openai.chat.completions.create(**options, stream=True)
    with pytest.raises(openai.BadRequestError):
        pods.openai.chat.completions.create(**HELLO, logit_bias={"999999": 5})
    pods.openai.chat.completions.create(**HELLO | {"temperature": 1e-30})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected


def test_grpc_refusals_have_the_right_code_and_the_field(pods):
    def refusal(call):
        with pytest.raises(grpc.RpcError) as caught:
            list(call())
        rpc_status.from_call(caught.value).details[0].Unpack(details := BadRequest())
        return caught.value.code().name, details.field_violations[0].field

    with pods.client() as client, pods.channel("tokenizer") as channel:
        stub = inference_pb2_grpc.InferenceServiceStub(channel)
        assert refusal(lambda: stub.Generate(inference_pb2.GenerateRequest(model="x" * 50_000))) == (
            "NOT_FOUND",
            "model",
        )
        for call, field in [
            (lambda: client.generate([message("user", image(b"junk"))]), "messages[0].content[0]"),
            (lambda: client.generate("Hello", top_p=2), "top_p"),
            (lambda: client.encode(audio(b"junk")), "model"),
            (lambda: client.detokenize([49280]), "token_ids"),
            (lambda: stub.Encode(inference_pb2.EncodeRequest()), "media"),
            (lambda: stub.Transcribe(iter([])), "config"),
        ]:
            assert refusal(call) == ("INVALID_ARGUMENT", field)


def test_the_decoder_does_not_trust_its_caller(pods):
    sampling = decoder_pb2.Sampling(max_tokens=1, top_p=1, logit_bias={10**6: 1})
    request = decoder_pb2.GenerateRequest(start=decoder_pb2.Start(token_ids=[1], sampling=sampling))
    with pods.channel("decoder") as channel, pytest.raises(grpc.RpcError) as caught:
        list(decoder_pb2_grpc.DecoderServiceStub(channel).Generate(iter([request])))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_full_queue_turns_requests_away_while_probes_are_answered(pods):
    encoder = pods.commands["encoder"].process
    request = HELLO | content(image_part(pictures.noise(101)))
    with ThreadPoolExecutor(24) as pool:
        encoder.suspend()
        try:
            waiting = [pool.submit(pods.openai.chat.completions.create, **request) for _ in range(24)]
            eventually(lambda: pods.counters("decoder")["requests"] == 24)
            with pytest.raises(openai.RateLimitError, match="--max-concurrent-requests"):
                pods.openai.chat.completions.create(**HELLO)
            assert [model.id for model in pods.openai.models.list()] == ["model", "alias"]
        finally:
            encoder.resume()
    assert len({each.result().choices[0].message.content for each in waiting}) == 1
