"""Reasoning, text and several calls in the Responses and Messages APIs, and as their history."""

import json
from types import SimpleNamespace

import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from triptych.core.errors import Unavailable
from triptych.gateway.dialects import messages
from triptych.gateway.dialects.blocks import Blocks
from triptych.gateway.dialects.messages_request import MessagesRequest
from triptych.gateway.dialects.responses import ResponseFormatter
from triptych.gateway.dialects.responses_request import ResponsesRequest
from triptych.v1.content_pb2 import Message
from triptych.v1.inference_pb2 import FINISH_REASON_TOOL_CALLS, GenerateResponse, Usage

GENERATION = SimpleNamespace(model_name="model", usage=lambda: Usage(prompt_tokens=9, completion_tokens=5))
DELTAS = [
    GenerateResponse(reasoning="Let me"),
    GenerateResponse(reasoning=" see.", text="Two"),
    GenerateResponse(text=" calls:", tool_calls=[{"id": "a", "name": "f", "arguments": '{"x":'}]),
    GenerateResponse(
        tool_calls=[{"arguments": "1}"}, {"index": 1, "id": "b", "name": "g", "arguments": "{}"}]
    ),
    GenerateResponse(finish_reason=FINISH_REASON_TOOL_CALLS),
]
AS_HISTORY = Message(
    role="assistant",
    reasoning="Let me see.",
    content=[{"text": "Two calls:"}],
    tool_calls=[
        {"id": "a", "name": "f", "arguments": '{"x":1}'},
        {"id": "b", "name": "g", "arguments": "{}"},
    ],
)


async def deltas(error=None):
    for delta in DELTAS[:2] if error else DELTAS:
        yield delta
    if error:
        raise error


async def read(stream):
    events = []
    for event in "".join([text async for text in stream]).strip().split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def formatter():
    return ResponseFormatter(ResponsesRequest(input="Hello"), GENERATION)


async def test_a_responses_items_come_back_as_one_message():
    events = await read(formatter().events(deltas()))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    output = events[-1]["response"]["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call", "function_call"]
    request, _ = ResponsesRequest(input=output).to_proto()
    assert list(request.messages) == [AS_HISTORY]


async def test_a_messages_blocks_come_back_as_one_message():
    events = await read(messages._events(GENERATION, deltas()))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1, 2, 3]
    blocks = Blocks()
    for delta in DELTAS:
        list(blocks.push(delta))
    content = [messages._content_block(block, block.text) for block in blocks.all]
    request, _ = MessagesRequest(messages=[{"role": "assistant", "content": content}]).to_proto()
    assert list(request.messages) == [AS_HISTORY]


def test_text_that_comes_with_the_end_of_a_call_follows_it():
    blocks = Blocks()
    list(blocks.push(GenerateResponse(tool_calls=[{"id": "a", "name": "f", "arguments": "{"}])))
    list(blocks.push(GenerateResponse(text="Done", tool_calls=[{"arguments": "}"}])))
    assert [(block.kind, block.text) for block in blocks.all] == [("tool_call", "{}"), ("text", "Done")]


async def test_a_failure_ends_each_stream_in_its_own_way():
    *_, failed = await read(formatter().events(deltas(Unavailable("lost"))))
    assert (failed["type"], failed["response"]["error"]["message"]) == ("response.failed", "lost")
    *_, error = await read(messages._events(GENERATION, deltas(Unavailable("lost"))))
    assert error == {"type": "error", "error": {"type": "overloaded_error", "message": "lost"}}


@pytest.mark.parametrize(
    ("arguments", "expected"), [('{"a": 1, "b": "cu', {"a": 1}), ("", {}), ('{"a": 1e999}', {})]
)
def test_arguments_that_are_cut_short_give_what_is_complete(arguments, expected):
    assert messages._parse_input(arguments) == expected
