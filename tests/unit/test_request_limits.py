"""The bounds on a request's entries, over JSON and over protobuf, are exact and come before the work."""

import asyncio

import pytest
from pydantic import ValidationError

from triptych.core import limits
from triptych.core.admission import Admission, holding_chunk, record_bytes
from triptych.core.errors import InvalidRequest, Overloaded
from triptych.gateway.chat_request import ChatRequest
from triptych.gateway.completions import CompletionRequest
from triptych.gateway.dialects.messages_request import MessagesRequest
from triptych.rpc.message_limits import check_message
from triptych.v1.inference_pb2 import GenerateRequest
from triptych.v1.tokenizer_pb2 import DetokenizeRequest

NOT_A_MESSAGE = 5
"""An entry that validation would refuse, so an error about the count shows that the count came first."""


def chat(content="Hi", **fields):
    return ChatRequest.from_json_value({"messages": [{"role": "user", "content": content}]} | fields)


def test_logit_bias_is_refused_at_its_first_bad_entry():
    with pytest.raises(ValidationError) as caught:
        ChatRequest.model_validate(
            {"messages": [], "logit_bias": {f"k{index}": "x" for index in range(1000)}}
        )
    assert caught.value.error_count() == 1


@pytest.mark.parametrize(
    ("make_fields", "limit", "param"),
    [
        (lambda entries: {"messages": entries}, limits.MAX_MESSAGES, "messages"),
        (lambda entries: {"content": entries}, limits.MAX_MESSAGE_PARTS, "messages"),
        (lambda entries: {"messages": [{"tool_calls": entries}]}, limits.MAX_MESSAGE_PARTS, "messages"),
        (lambda entries: {"tools": entries}, limits.MAX_TOOLS, "tools"),
    ],
)
def test_entries_are_counted_before_any_is_validated(make_fields, limit, param):
    with pytest.raises(InvalidRequest, match=rf"^{param}\[0\]"):
        chat(**make_fields([NOT_A_MESSAGE] * limit))
    with pytest.raises(InvalidRequest, match=f"^{param}: .* limit of {limit}"):
        chat(**make_fields([NOT_A_MESSAGE] * (limit + 1)))


def test_the_messages_api_has_the_same_limit_on_messages():
    body = {"messages": [NOT_A_MESSAGE] * (limits.MAX_MESSAGES + 1), "max_tokens": 1}
    with pytest.raises(InvalidRequest, match=f"^messages: .* limit of {limits.MAX_MESSAGES}"):
        MessagesRequest.from_json_value(body)


def test_one_prompt_may_have_more_tokens_than_there_may_be_prompts():
    assert CompletionRequest.from_json_value({"prompt": [1] * 1000}).prompt == [[1] * 1000]
    with pytest.raises(InvalidRequest, match=r"^prompt: .* limit of 128"):
        CompletionRequest.from_json_value({"prompt": [[1]] * 129})


def test_logit_bias_is_bounded_over_all_prompts_and_choices():
    fields = {"prompt": ["a"] * 64, "n": 2, "logit_bias": dict.fromkeys(range(8192), 1)}
    assert len(CompletionRequest.from_json_value(fields).to_protos()) == 64
    with pytest.raises(InvalidRequest, match=r"^logit_bias: .* 128 choices"):
        CompletionRequest.from_json_value(fields | {"stop_token_ids": [1]}).to_protos()


def test_object_with_too_many_fields_is_refused():
    nulls = dict.fromkeys(map(str, range(limits.MAX_OBJECT_FIELDS)))
    with pytest.raises(InvalidRequest, match=r"^the request: .* 256 fields"):
        chat(**nulls)
    with pytest.raises(InvalidRequest, match=r"^stream_options: .* 256 fields"):
        chat(stream_options=nulls | {"include_usage": True})


def test_ignored_parameters_are_not_kept():
    assert chat(metadata={"a": "b"}, user="me").model_extra == {}


def test_schema_is_measured_before_it_is_serialized():
    with pytest.raises(InvalidRequest, match=r"^structured_outputs.json: .* 1048576 characters"):
        chat(structured_outputs={"json": {"enum": [0.123456789] * 90_000}})
    assert chat(structured_outputs={"json": {"enum": [0.123456789] * 87_000}})


async def check(message):
    return await check_message(message.SerializeToString(), message.DESCRIPTOR)


@pytest.mark.parametrize(("extra", "is_refused"), [("", False), ("a", True)])
async def test_text_is_bounded_in_bytes_over_the_whole_request_and_media_is_not_text(extra, is_refused):
    half = "é" * (limits.MAX_TEXT_BYTES // 4)
    texts = [half, half[: -len("user") // 2] + extra]
    content = [*texts, {"type": "image_url", "image_url": "a" * 1000}]
    parts = [*({"text": text} for text in texts), {"image": {"url": "a" * 1000}}]
    message = GenerateRequest(messages=[{"role": "user", "content": parts}])
    if is_refused:
        with pytest.raises(InvalidRequest, match=r"^messages\[0\].content\[1\].text: .* 32 MiB of text"):
            chat(content)
        with pytest.raises(InvalidRequest, match="32 MiB of text"):
            await check(message)
    else:
        assert chat(content).to_proto().messages == message.messages
        assert await check(message) < 1000


async def test_fields_are_counted_at_every_depth_while_other_calls_run(monkeypatch):
    monkeypatch.setattr("triptych.rpc.message_limits.MAX_JSON_VALUES", 20_000)
    other_call = asyncio.create_task(asyncio.sleep(0))
    assert (
        await check(GenerateRequest(messages=[{"content": [{}] * 19_999}]))
        == 20_000 * limits.PARSED_VALUE_BYTES
    )
    assert other_call.done()
    with pytest.raises(InvalidRequest, match="more than 20,000 fields"):
        await check(GenerateRequest(messages=[{"content": [{}] * 20_000}]))


async def test_a_bias_for_each_token_counts_once_and_the_most_token_ids_pass():
    biased = GenerateRequest(sampling={"logit_bias": dict.fromkeys(range(9999), 1.5)})
    assert await check(biased) == 10_000 * limits.PARSED_VALUE_BYTES
    assert await check(DetokenizeRequest(token_ids=[2**31 - 1] * limits.MAX_TOKENIZE_LENGTH))


@pytest.mark.parametrize("ending", [b"\x12", b"\x12\x05a", b"\x13", b"\x08" + b"\xff" * 11, b"\x12\x01\x09"])
async def test_damaged_message_is_refused(ending):
    data = GenerateRequest(model="a" * 20_000).SerializeToString() + ending
    with pytest.raises(InvalidRequest, match="damaged"):
        await check_message(data, GenerateRequest.DESCRIPTOR)


async def test_full_server_refuses_only_a_large_chunk_and_releases_every_byte():
    admission = Admission(max_requests=2, max_bytes=100)

    async def other_request():
        with admission.admit():
            with pytest.raises(Overloaded), holding_chunk(5_000_000):
                pass
            with holding_chunk(1000):
                record_bytes(50)
                assert admission.num_bytes == 1110

    with admission.admit():
        with holding_chunk(60):
            await asyncio.create_task(other_request())
        assert admission.num_bytes == 0
        outliving_block = holding_chunk(10)
        outliving_block.__enter__()
    outliving_block.__exit__(None, None, None)
    assert admission.num_bytes == 0
