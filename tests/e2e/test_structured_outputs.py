"""Structured outputs. The weights are random, so only the grammar can make an answer well-formed."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import pydantic
import pytest

from support.chat_api import chat, chat_text, greedy_request
from support.processes import eventually, suspended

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

    completion = pods.openai.chat.completions.parse(**greedy_request(max_tokens=40), response_format=Verdict)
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
