"""The Responses and Messages APIs, through their official clients. Each must answer as chat does."""

import base64
import json

import anthropic
import openai
import pytest
from anthropic.types import Message
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support import image_files, pdf_files
from support.chat_api import chat, file_part, image_part, user

PICTURE = image_files.noise(40)
PICTURE_URL = image_part(PICTURE)["image_url"]["url"]
PDF = pdf_files.of_texts("dialects")
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["large", "small"]}},
    "required": ["size"],
    "additionalProperties": False,
}
CHAT_TOOLS = [{"type": "function", "function": {"name": "measure", "parameters": SCHEMA}}]
RESPONSES_TOOLS = [{"type": "function", "name": "measure", "parameters": SCHEMA, "strict": True}]
MESSAGES_TOOLS = [{"name": "measure", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]


def source(data):
    return {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}


def respond(pods, **options):
    """Returns a response, after checking that its stream is well formed and adds up to the same."""
    options = {"model": "model", "temperature": 0, "max_output_tokens": 12} | options
    body = pods.openai.responses.with_raw_response.create(**options).http_response.json()
    whole = Response.model_validate(body)
    events = [event.to_dict() for event in pods.openai.responses.create(**options, stream=True)]
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{whole.status}")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    streamed = "".join(event.get("delta", "") for event in events)
    assert streamed == "".join(item.get("arguments") or item["content"][0]["text"] for item in body["output"])
    return whole


@pytest.fixture
def client(pods):
    with anthropic.Anthropic(base_url=pods.url, api_key="unused", max_retries=0) as client:
        yield client


def send(client, **options):
    """Returns a message, after checking that the SDK's stream helper assembles the same."""
    options = {"model": "model", "max_tokens": 12, "extra_body": {"temperature": 0}} | options
    whole = Message.model_validate(client.messages.with_raw_response.create(**options).json())
    with client.messages.stream(**options) as stream:
        streamed = stream.get_final_message()

    def summary(message):
        blocks = [
            block.text if block.type == "text" else (block.name, block.input) for block in message.content
        ]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert summary(streamed) == summary(whole)
    return whole


def test_instructions_a_picture_and_a_document_give_chats_answer(pods, client):
    document = file_part(PDF, filename="a.pdf", detail="auto")
    system = {"role": "system", "content": "Be brief."}
    expected = chat(pods, messages=[system, user(image_part(PICTURE, "auto"), document, "Why?")])
    text = expected.choices[0].message.content

    parts = [
        {"type": "input_image", "image_url": PICTURE_URL, "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": document["file"]["file_data"]},
        {"type": "input_text", "text": "Why?"},
    ]
    response = respond(pods, instructions="Be brief.", input=[{"role": "user", "content": parts}], store=True)
    assert (response.output_text, response.usage.input_tokens) == (text, expected.usage.prompt_tokens)
    assert response.incomplete_details.reason == "max_output_tokens"

    blocks = [
        {"type": "image", "source": source(PICTURE)},
        {"type": "document", "title": "a.pdf", "source": source(PDF)},
        {"type": "text", "text": "Why?", "cache_control": {"type": "ephemeral"}},
    ]
    request = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [{"role": "user", "content": blocks}],
    }
    message = send(client, **request)
    assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
    num_tokens = client.messages.count_tokens(model="model", **request).input_tokens
    assert message.usage.cache_read_input_tokens == response.usage.input_tokens_details.cached_tokens > 0
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == num_tokens
    assert num_tokens == expected.usage.prompt_tokens


def chats_answer_after(pods, call_id, arguments):
    call = {"id": call_id, "type": "function", "function": {"name": "measure", "arguments": arguments}}
    result = user("It is:", image_part(PICTURE, "auto")) | {"role": "tool", "tool_call_id": call_id}
    history = [user("Hello"), {"role": "assistant", "tool_calls": [call]}, result]
    return chat(pods, messages=history, tools=CHAT_TOOLS, tool_choice="none").choices[0].message.content


def test_a_tool_loop_over_responses(pods):
    forced = {"tools": RESPONSES_TOOLS, "tool_choice": {"type": "function", "name": "measure"}}
    with pods.openai.responses.stream(
        model="model", input="Hello", max_output_tokens=100, **forced
    ) as stream:
        [parsed_call] = stream.get_final_response().output
    assert parsed_call.parsed_arguments["size"] in ("large", "small")
    [call] = respond(pods, input="Hello", max_output_tokens=100, **forced).output
    output = [{"type": "input_text", "text": "It is:"}, {"type": "input_image", "image_url": PICTURE_URL}]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    history = [{"role": "user", "content": "Hello"}, call, result]
    answer = respond(pods, input=history, tools=RESPONSES_TOOLS, tool_choice="none")
    assert answer.output_text == chats_answer_after(pods, call.call_id, call.arguments)


def test_a_tool_loop_over_messages(pods, client):
    hello = {"role": "user", "content": "Hello"}
    forced = {"type": "tool", "name": "measure"}
    first = send(client, messages=[hello], tools=MESSAGES_TOOLS, tool_choice=forced, max_tokens=100)
    [call] = first.content
    assert (first.stop_reason, list(call.input)) == ("tool_use", ["size"])
    output = [{"type": "text", "text": "It is:"}, {"type": "image", "source": source(PICTURE)}]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": output}
    history = [hello, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    answer = send(client, messages=history, tools=MESSAGES_TOOLS, tool_choice={"type": "none"})
    assert answer.content[0].text == chats_answer_after(pods, call.id, json.dumps(call.input))


def test_structured_output(pods, client):
    text_format = {"format": {"type": "json_schema", "name": "size", "schema": SCHEMA, "strict": True}}
    response = respond(pods, input="Hello", text=text_format, max_output_tokens=100)
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = send(client, messages=[user("Hello")], output_config=config, max_tokens=100)
    assert (response.status, message.stop_reason) == ("completed", "end_turn")
    assert list(json.loads(response.output_text)) == list(json.loads(message.content[0].text)) == ["size"]


def test_a_stop_sequence_is_named_and_a_last_assistant_message_is_continued(pods, client):
    text = send(client, messages=[user("Hello")]).content[0].text
    stop = text[10:16]
    message = send(client, messages=[user("Hello")], stop_sequences=["never written", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert message.content[0].text == text[: text.index(stop)]

    begun = [user("Hello"), {"role": "assistant", "content": "Well"}]
    expected = chat(pods, messages=begun, extra_body={"continue_final_message": True})
    assert send(client, messages=begun).content[0].text == expected.choices[0].message.content


@pytest.mark.parametrize(
    ("options", "param", "problem"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the earlier input"),
        ({"background": True}, "background", "use stream"),
        ({"tools": [{"type": "web_search", "search_context_size": "low"}]}, "tools[0]", "as a function"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "send the earlier input"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        (
            {
                "instructions": "Hi",
                "input": [{"role": "user", "content": [{"type": "input_image", "image_url": "AAAA"}]}],
            },
            "input[0].content[0]",
            "not a picture",
        ),
    ],
)
def test_responses_refuses_before_streaming_and_names_its_own_field(pods, options, param, problem):
    with pytest.raises(openai.BadRequestError, match=problem) as refusal:
        pods.openai.responses.create(**{"model": "model", "input": "Hello", "stream": True} | options)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("options", "error_type", "problem"),
    [
        ({"model": "other"}, "not_found_error", "the model 'other'"),
        ({"messages": 3}, "invalid_request_error", "messages: "),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "invalid_request_error",
            "tools[0]: ",
        ),
        (
            {
                "system": "Hi",
                "messages": [{"role": "user", "content": [{"type": "image", "source": source(b"x")}]}],
            },
            "invalid_request_error",
            "messages[0].content[0]: this is not a picture",
        ),
    ],
)
def test_messages_refuses_in_anthropics_shape(client, options, error_type, problem):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        client.messages.create(
            **{"model": "model", "messages": [user("Hi")], "max_tokens": 5, "stream": True} | options
        )
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", error_type)
    assert body["error"]["message"].startswith(problem)


def test_a_messages_route_that_is_not_served_is_refused_in_anthropics_shape(pods):
    assert pods.http.get("/v1/messages/batches").json()["error"]["type"] == "not_found_error"


def test_ping(pods):
    assert pods.http.get("/ping").status_code == pods.http.post("/ping").status_code == 200
