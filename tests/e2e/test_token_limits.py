"""`max_tokens` is a ceiling: a value past the context gets an answer."""

import sys

import pytest

from support.chat_api import chat, chat_text


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("limit", [64_000, 2**70])
def test_limit_past_the_context_is_answered(pods, name, limit):
    options = {name: limit, "guided_choice": ["yes"]}
    assert chat_text(pods, extra_body=options) == "yes"
    completion = pods.http.post("/v1/completions", json={"prompt": "Hi"} | options).json()
    assert completion["choices"][0]["text"].strip() == "yes"


def test_python_client_takes_a_limit_past_int32(pods):
    with pods.client() as client:
        deltas = client.generate("Hi", max_tokens=sys.maxsize, structured_output={"regex": "yes"})
        assert "".join(delta.text for delta in deltas) == "yes"


@pytest.mark.slow
def test_answer_ends_with_length_when_no_room_is_left(pods):
    messages = [{"role": "user", "content": " word" * 3040}]
    completion = chat(pods, messages=messages, max_tokens=64_000, extra_body={"min_tokens": 5000})
    assert completion.choices[0].finish_reason == "length"
    # The KV cache holds 3,072 tokens, and the last token needs no place in it.
    assert completion.usage.total_tokens in (3072, 3073)
