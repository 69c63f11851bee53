"""Structured outputs. The weights are random, so only the grammar can make an answer well-formed."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import pydantic
import pytest

from support.chat_api import chat, chat_text, greedy_request, unread_request
from support.processes import eventually, has_exited, suspended

CLOSING_BRACE_TOKEN_ID = 109
CITY_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "size": {"enum": ["large", "small"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}


@pytest.fixture(params=range(3))
def sample(request, pods):
    """A function that samples one complete answer. Each test that uses it runs with three seeds."""

    def sample(**options):
        choice = chat(pods, temperature=1, seed=request.param, max_tokens=100, **options).choices[0]
        assert choice.finish_reason == "stop"
        return choice.message.content

    return sample


def test_json_schema(sample):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY_SCHEMA}}
    jsonschema.validate(json.loads(sample(response_format=response_format)), CITY_SCHEMA)
    jsonschema.validate(json.loads(sample(extra_body={"guided_json": CITY_SCHEMA})), CITY_SCHEMA)


def test_json_object(sample):
    text = sample(response_format={"type": "json_object"}, logit_bias={CLOSING_BRACE_TOKEN_ID: 100})
    assert json.loads(text) == {}


def test_regex(sample):
    pattern = r"[0-9]{3}-[a-c]{2}"
    assert re.fullmatch(pattern, sample(extra_body={"guided_regex": pattern}))


def test_choice(sample):
    for choices in (["a<end_of_utterance><image>"], ["", "é"]):
        assert sample(extra_body={"guided_choice": choices}) in choices
    choices = ['say "yes"', "no\n"]
    assert sample(extra_body={"structured_outputs": {"choice": choices}}) in choices


def test_official_client_parses_a_pydantic_model(pods):
    class Verdict(pydantic.BaseModel):
        good: bool
        votes: set[bool]

    completion = pods.openai.chat.completions.parse(**greedy_request(max_tokens=60), response_format=Verdict)
    assert isinstance(completion.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("extra_body", "param"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": {"type": "nothing"}}, "guided_json"),
        ({"guided_json": {"type": "string", "minLength": 3, "maxLength": 2}}, "guided_json"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "a,b", "stop_token_ids": [28]}, "stop_token_ids"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_constraint_that_cannot_be_enforced_is_rejected_by_name(pods, extra_body, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(pods, stream=True, extra_body=extra_body)
    assert caught.value.param == param


SET_SCHEMA = {
    "type": "object",
    "properties": {
        "é\r\n/,": {"type": "array", "items": {"type": "integer"}, "maxItems": 2, "uniqueItems": True},
        "sizes": {"type": "array", "items": {"enum": ["s", "m"]}, "minItems": 2, "uniqueItems": True},
    },
    "required": ["sizes"],
    "additionalProperties": False,
}
SET_KEYWORD = "#/properties/%C3%A9%0D%0A~1%2C/uniqueItems"
SET_TOOLS = [{"function": {"name": "ring"}}, {"function": {"name": "pick", "parameters": SET_SCHEMA}}]


def set_format(**options):
    return {"type": "json_schema", "json_schema": {"name": "sets", "schema": SET_SCHEMA} | options}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "header"),
    [
        ({"response_format": set_format(), "n": 2}, f"response_format{SET_KEYWORD}"),
        ({"guided_json": SET_SCHEMA}, f"guided_json{SET_KEYWORD}"),
        ({"structured_outputs": {"json": SET_SCHEMA}}, f"structured_outputs.json{SET_KEYWORD}"),
        ({"tools": SET_TOOLS, "tool_choice": {"function": {"name": "pick"}}}, f"tools[1]{SET_KEYWORD}"),
        ({"tools": SET_TOOLS}, "tools"),
        ({"guided_json": CITY_SCHEMA}, None),
    ],
)
def test_header_names_the_keywords_that_are_not_enforced(pods, options, header, stream):
    response = pods.http.post(
        "/v1/chat/completions", json=greedy_request(stream=stream, max_tokens=1) | options
    )
    assert response.status_code == 200
    assert response.headers.get("x-unenforced-keywords") == header


def test_grpc_names_the_keywords_once_and_the_rest_is_enforced(pods):
    schema = SET_SCHEMA | {"propertyNames": {"const": "sizes"}}
    with pods.client() as client:
        first, *rest = client.generate(
            "Hi", max_tokens=60, structured_output={"json_schema": json.dumps(schema)}
        )
    assert first.unenforced_keywords == [f"structured_output{SET_KEYWORD}"]
    assert not any(delta.unenforced_keywords for delta in rest)
    assert sorted(json.loads("".join(delta.text for delta in [first, *rest]))["sizes"]) == ["m", "s"]


def test_strict_refuses_a_keyword_by_its_place(pods):
    problem = "uniqueItems at #/properties/%C3%A9%0D%0A~1%2C cannot be enforced"
    with pytest.raises(openai.BadRequestError, match=f"response_format: {problem}"):
        chat(pods, response_format=set_format(strict=True), stream=True)
    tool = {"function": {"name": "pick", "parameters": SET_SCHEMA, "strict": True}}
    with pytest.raises(openai.BadRequestError, match=rf"tools\[0\]: {problem}"):
        chat(pods, tools=[tool])


def test_schema_that_crashes_the_compiler_fails_only_its_request(pods):
    depth = 20_000
    definitions = {f"d{index}": {"allOf": [{"$ref": f"#/$defs/d{index + 1}"}]} for index in range(depth)}
    definitions[f"d{depth}"] = {"type": "null"}
    schema = json.dumps({"$ref": "#/$defs/d0", "$defs": definitions}, separators=(",", ":"))
    with pytest.raises(openai.BadRequestError, match="guided_json: it cannot be enforced"):
        chat(pods, extra_body={"guided_json": schema})
    assert chat_text(pods)


@pytest.mark.slow
def test_other_requests_are_answered_while_a_grammar_compiles(pods):
    words = [f"word{index}" for index in range(3000)]
    with ThreadPoolExecutor(1) as pool:
        constrained = pool.submit(chat_text, pods, extra_body={"guided_choice": words})
        [compiler] = eventually(pods.commands["decoder"].process.children)
        with suspended(compiler):
            assert chat_text(pods)
            assert compiler.status() == psutil.STATUS_STOPPED
    assert constrained.result() in words


def costly_request(index, stage):
    """Returns a request whose form takes the stage's subprocess all the time that it may have."""
    if stage == "tokenizer":
        patterns = {f"^{number}-{index}[a-z]*$": True for number in range(9000)}
        return {"guided_json": {"patternProperties": patterns}}
    return {"guided_regex": r"(?i)\p{L}x" * 20_000 + str(index)}


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["tokenizer", "decoder"])
def test_costly_schemas_hold_up_no_simple_one_and_end_at_a_hang_up(pods, stage):
    subprocesses = pods.commands[stage].process.children
    with contextlib.ExitStack() as connections:
        for index in range(4):
            connections.enter_context(unread_request(pods, **costly_request(index, stage)))
        [slow] = eventually(lambda: [child for child in subprocesses() if cpu_seconds(child) > 0.9])
        with contextlib.suppress(psutil.NoSuchProcess), suspended(slow):
            answer = chat_text(pods, extra_body={"guided_json": {"type": "string", "pattern": f"^{stage}$"}})
            assert json.loads(answer) == stage
            assert not has_exited(slow)
            connections.close()
            # It is stopped, so only the server can have ended it.
            eventually(lambda: not subprocesses())


def cpu_seconds(process):
    try:
        return sum(process.cpu_times()[:2])
    except psutil.NoSuchProcess:
        return 0
