"""Tool calls that `tool_choice` forces. operator_flags/test_chat_defaults.py tests the automatic kind."""

import json

import jsonschema

from support.chat_api import chat, chat_streamed, chat_text, user

CITY_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "size": {"enum": ["large", "small"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "describe", "description": "Of a city", "parameters": CITY_SCHEMA},
    },
    {"type": "function", "function": {"name": "ring"}},
]
CALL_DESCRIBE = {
    "tools": TOOLS,
    "tool_choice": {"type": "function", "function": {"name": "describe"}},
    "max_tokens": 150,
}


def only_tool_call(completion):
    """Returns the name and the arguments of a completion that is one tool call and nothing else."""
    choice = completion.choices[0]
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content
    [call] = choice.message.tool_calls
    return call.function.name, json.loads(call.function.arguments)


def test_named_tool_is_called_once_and_stop_strings_do_not_cut_its_arguments(pods):
    name, arguments = only_tool_call(chat(pods, **CALL_DESCRIBE, stop=["\n", "size"]))
    assert name == "describe"
    jsonschema.validate(arguments, CITY_SCHEMA)
    assert only_tool_call(chat_streamed(pods, **CALL_DESCRIBE)) == (name, arguments)


def test_tool_call_and_its_result_are_rendered_into_the_next_prompt(pods):
    completion = chat(pods, **CALL_DESCRIBE)
    _, arguments = only_tool_call(completion)
    call_message = completion.choices[0].message
    result = {"role": "tool", "tool_call_id": call_message.tool_calls[0].id, "content": "It is sunny"}
    assert chat_text(pods, messages=[user("Hello"), call_message, result], tools=TOOLS, tool_choice="none")

    history = {"messages": [user("Hello"), call_message.model_dump(), result], "tools": TOOLS}
    token_ids = pods.http.post("/tokenize", json=history).json()["tokens"]
    prompt = pods.http.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]
    assert "Of a city" in prompt
    assert f'"size": "{arguments["size"]}"' in prompt
    assert "It is sunny" in prompt


def test_required_call_may_be_to_any_of_the_tools(pods):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 150}
    calls = [only_tool_call(chat(pods, **options, temperature=50, seed=seed)) for seed in range(8)]
    assert {name for name, _ in calls} == {"describe", "ring"}
    assert ("ring", {}) in calls


def test_call_that_max_tokens_cut_off_is_accepted_as_history(pods):
    num_tokens = chat(pods, **CALL_DESCRIBE).usage.completion_tokens
    [choice] = chat(pods, **CALL_DESCRIBE | {"max_tokens": num_tokens - 8}).choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "length"
    assert not call.function.arguments.endswith("}")
    result = {"role": "tool", "tool_call_id": call.id, "content": "The arguments are not JSON"}
    assert chat_text(pods, messages=[user("Hello"), choice.message.model_dump(), result])
