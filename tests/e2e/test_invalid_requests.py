"""An invalid request gets the right status, is told which field is wrong, and changes no state."""

import json

import grpc
import openai
import pytest
from google.rpc.error_details_pb2 import BadRequest
from grpc_status import rpc_status

from support import image_files
from support.chat_api import chat, chat_text, greedy_request, image_part, join_deltas, user
from triptych.client import audio, image, message
from triptych.internal.v1 import decoder_pb2, decoder_pb2_grpc
from triptych.v1 import inference_pb2, inference_pb2_grpc

VOCAB_SIZE = 49280
FILE_URL_PART = {"type": "image_url", "image_url": {"url": "file:///a.png"}}


def with_parts(*parts):
    return {"messages": [user("Hello", *parts)]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("overrides", "status", "param"),
    [
        ({"model": "other"}, 404, "model"),
        ({"logit_bias": {str(VOCAB_SIZE): 1}}, 400, "logit_bias"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": -(2**40)}, 400, "max_tokens"),
        ({"max_completion_tokens": 0}, 400, "max_completion_tokens"),
        ({"stop": [""]}, 400, "stop"),
        ({"logit_bias": {"a": 1}}, 400, "logit_bias"),
        ({"messages": [{"role": "user", "content": None}]}, 400, "messages[0].content"),
        ({"n": 129}, 400, "n"),
        ({"n": 25}, 400, "n"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "messages[0].content"),
        (with_parts("\ud800"), 400, "messages[0].content[1].text"),
        (with_parts(" word" * 5000), 400, "messages"),
        (with_parts("x" * 1_000_000), 400, "messages"),
        (with_parts(*[image_part(image_files.plain("red"))] * 33), 400, "messages"),
        (with_parts(image_part(image_files.noise(0)[:500])), 400, "messages[0].content[1]"),
        (with_parts(FILE_URL_PART), 400, "messages[0].content[1]"),
        (with_parts({"type": "video_url"}), 400, "messages[0].content[1]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_has_openai_format_and_comes_before_any_stream(pods, overrides, status, param, stream):
    encoder_counters = pods.counters("encoder")
    decoder_counters = pods.counters("decoder")
    body = json.dumps(greedy_request(stream=stream, **overrides))
    response = pods.http.post(
        "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
    )

    assert response.status_code == status
    error = response.json()["error"]
    assert error["param"] == param
    assert error["type"] == "invalid_request_error"
    assert pods.counters("encoder") == encoder_counters
    assert pods.counters("decoder") == decoder_counters


def test_prompt_too_long_for_the_kv_cache_is_rejected_before_its_image_is_encoded(pods):
    new_image = image_part(image_files.noise(100))
    before = pods.counters("encoder")
    with pytest.raises(openai.BadRequestError, match="--kv-cache-memory-bytes allows 3072"):
        chat(pods, **with_parts(new_image, " word" * 3500))
    assert pods.counters("encoder") == before

    usage = chat(pods, **with_parts(new_image), max_tokens=5).usage
    assert usage.completion_tokens == 5
    assert usage.prompt_tokens_details.cached_tokens == 0
    assert pods.counters("encoder")["encoded_sequences"] == before["encoded_sequences"] + 1


def test_invalid_and_extreme_requests_do_not_affect_a_running_stream(pods):
    options = {"max_tokens": 300, "extra_body": {"ignore_eos": True}}
    expected = chat_text(pods, **options)
    chunks = chat(pods, **options, stream=True)
    with pytest.raises(openai.BadRequestError):
        chat(pods, logit_bias={"999999": 5})
    chat(pods, temperature=1e-30)
    assert join_deltas(chunks) == expected


def test_grpc_error_has_the_right_code_and_names_the_field(pods):
    def code_and_field(call):
        with pytest.raises(grpc.RpcError) as caught:
            list(call())
        details = BadRequest()
        rpc_status.from_call(caught.value).details[0].Unpack(details)
        return caught.value.code().name, details.field_violations[0].field

    with pods.client() as client, pods.channel("tokenizer") as channel:
        stub = inference_pb2_grpc.InferenceServiceStub(channel)
        unknown_model = inference_pb2.GenerateRequest(model="x" * 50_000)
        assert code_and_field(lambda: stub.Generate(unknown_model)) == ("NOT_FOUND", "model")
        for call, field in [
            (lambda: client.generate([message("user", image(b"junk"))]), "messages[0].content[0]"),
            (lambda: client.generate("Hello", top_p=2), "top_p"),
            (lambda: client.encode(audio(b"junk")), "model"),
            (lambda: client.detokenize([VOCAB_SIZE]), "token_ids"),
            (lambda: stub.Encode(inference_pb2.EncodeRequest()), "media"),
            (lambda: stub.Transcribe(iter([])), "config"),
        ]:
            assert code_and_field(call) == ("INVALID_ARGUMENT", field)


def test_decoder_validates_requests_itself(pods):
    sampling = decoder_pb2.Sampling(max_tokens=1, top_p=1, logit_bias={10**6: 1})
    request = decoder_pb2.GenerateRequest(start=decoder_pb2.Start(token_ids=[1], sampling=sampling))
    with pods.channel("decoder") as channel, pytest.raises(grpc.RpcError) as caught:
        list(decoder_pb2_grpc.DecoderServiceStub(channel).Generate(iter([request])))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
