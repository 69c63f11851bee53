"""The flags that shape a chat: sampling defaults, the chat template and the tool call parser."""

import json

import openai
import pytest

from support import image_files
from support.chat_api import image_part, user

TOOL_CALL_TOKEN_ID = 49152
HELLO = {"model": "model", "messages": [user("Hello")]}
LIGHT_SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": LIGHT_SCHEMA, "strict": True}}]
INCLINED_TO_CALL = {"tools": TOOLS, "logit_bias": {TOOL_CALL_TOKEN_ID: 100}, "parallel_tool_calls": False}


def chat_with_defaults(server, **options):
    """Sends a request that leaves the temperature and the length to the server."""
    return server.openai.chat.completions.create(**HELLO | options)


def test_override_generation_config_sets_the_temperature_and_caps_the_length(server):
    completion = chat_with_defaults(server, max_tokens=None)
    assert completion.usage.completion_tokens == 70
    assert chat_with_defaults(server, max_tokens=500).choices == completion.choices


def test_chat_template_kwargs_reach_the_template_but_cannot_replace_it(server):
    def tokenize(**kwargs):
        return server.post("/tokenize", json=HELLO | {"chat_template_kwargs": kwargs}).json()

    assert tokenize(enable_thinking=False)["count"] > tokenize()["count"]
    assert tokenize(chat_template="{{ 1 }}")["error"]["param"] == "chat_template_kwargs"


def test_model_may_decline_to_call_a_tool(server):
    assert chat_with_defaults(server, tools=TOOLS).choices[0].message.tool_calls is None


def test_automatic_tool_call_is_parsed_whole_and_streamed(server):
    choice = chat_with_defaults(server, **INCLINED_TO_CALL).choices[0]
    assert choice.finish_reason == "tool_calls"
    [call] = choice.message.tool_calls
    assert call.function.name == "light"
    assert list(json.loads(call.function.arguments)) == ["on"]

    deltas = []
    for chunk in chat_with_defaults(server, **INCLINED_TO_CALL, stream=True):
        deltas += chunk.choices[0].delta.tool_calls or []
    assert deltas[0].id
    assert not any(delta.id for delta in deltas[1:])
    assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments


def test_tool_choice_none_prevents_a_call(server):
    choice = chat_with_defaults(server, **INCLINED_TO_CALL, tool_choice="none").choices[0]
    assert choice.message.tool_calls is None


def test_text_only_model_rejects_an_image(server):
    with pytest.raises(openai.BadRequestError, match="does not take pictures"):
        chat_with_defaults(server, messages=[user(image_part(image_files.plain("red")))])


def test_reasoning_comes_apart_from_the_content_whole_and_streamed(server):
    messages = [user("Hello"), {"role": "assistant", "content": "<think>Well"}]
    options = {"messages": messages, "max_tokens": 9, "extra_body": {"continue_final_message": True}}
    completion = chat_with_defaults(server, **options)
    answer = completion.choices[0].message
    assert answer.reasoning
    assert (answer.reasoning_content, answer.content) == (answer.reasoning, "")
    assert completion.usage.completion_tokens_details.reasoning_tokens == 9

    deltas = [chunk.choices[0].delta for chunk in chat_with_defaults(server, **options, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == answer.reasoning
    assert not any(delta.content for delta in deltas)
