"""Plain dicts give the same protos as the gateway makes of the same JSON."""

import pytest

from support.chat_api import audio_part, file_part, image_part, video_part
from triptych.client import AsyncClient, _dicts, image, message
from triptych.gateway.content_parts import Part
from triptych.v1.content_pb2 import TOOL_CHOICE_REQUIRED, ChatOptions, ContentPart, Message
from triptych.v1.inference_pb2 import StructuredOutput


@pytest.mark.parametrize(
    "part",
    [
        {"type": "text", "text": "Hi"},
        {"type": "audio_url", "audio_url": "http://example.com/a.wav"},
        image_part(b"a"),
        image_part(b"a", "high"),
        audio_part(b"a"),
        video_part(b"a"),
        file_part(b"a"),
        file_part(b"a", filename="a.pdf", pages="2", content="text"),
    ],
)
def test_a_part(part):
    expected = ContentPart()
    Part.model_validate(part).write_to(expected)
    assert _dicts.to_part(part) == expected


def test_messages():
    assert _dicts.to_message({"role": "user", "content": [image(b"a"), "Hi"]}) == message(
        "user", image(b"a"), "Hi"
    )
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": "é"}}}
    expected = Message(role="assistant", tool_calls=[{"id": "1", "name": "f", "arguments": '{"a": "é"}'}])
    assert _dicts.to_message({"role": "assistant", "content": None, "tool_calls": [call]}) == expected
    with pytest.raises(ValueError, match="'picture' is unknown"):
        _dicts.to_message({"role": "user", "content": [{"type": "picture"}]})


def test_options_and_schemas():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    options = {"tools": [tool], "tool_choice": tool, "chat_template_kwargs": {"enable_thinking": False}}
    assert _dicts.to_chat_options(options) == ChatOptions(
        tools=[{"name": "f", "parameters": '{"type": "object"}'}],
        tool_choice=TOOL_CHOICE_REQUIRED,
        tool_name="f",
        chat_template_kwargs='{"enable_thinking": false}',
    )
    assert _dicts.to_structured_output({"json_schema": {}}) == StructuredOutput(json_schema="{}")
    assert _dicts.to_structured_output({"choice": ["a"]}) == StructuredOutput(choice={"texts": ["a"]})
    with pytest.raises(ValueError, match="json_schema"):
        _dicts.to_structured_output({"type": "object"})


@pytest.mark.parametrize("samples", [b"\0\0", [b"\0\0"]])
async def test_live_audio_that_is_not_an_async_iterable_is_refused_before_the_call(samples):
    async with AsyncClient("127.0.0.1:1") as client:
        with pytest.raises(TypeError, match="async iterable"):
            client.transcribe_live(samples)
