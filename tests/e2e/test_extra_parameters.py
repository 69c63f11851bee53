"""vLLM's and llama.cpp's parameters, and fields that the server does not know."""

import json

import pytest

from support import image_files
from support.chat_api import chat, chat_streamed, chat_text, greedy_request, image_part, user

BODIES = {
    "/v1/chat/completions": greedy_request(),
    "/v1/completions": {"prompt": "Hello", "max_tokens": 12},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 12},
    "/v1/messages": greedy_request(),
}
LOOPS = {"logit_bias": {"500": 100}, "repetition_detection": {"max_pattern_size": 3, "min_count": 5}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_field_is_named_in_a_header_and_once_in_the_log(pods, path, stream):
    response = pods.http.post(path, json=BODIES[path] | {"stream": stream, "novel\r\né": [1], "unset": None})
    assert (response.status_code, response.headers["x-ignored-parameters"]) == (200, "novel%0D%0A%C3%A9")
    assert pods.output.count("unknown field novel%0D%0A%C3%A9") == 1
    assert "x-ignored-parameters" not in pods.http.post(path, json=BODIES[path]).headers


def test_the_header_names_a_nested_field_once_and_stays_short(pods):
    def header(**fields):
        return pods.http.post("/v1/chat/completions", json=greedy_request(**fields)).headers[
            "x-ignored-parameters"
        ]

    assert header(messages=[user("Hi") | {"time": 1}] * 3) == "messages[0].time"
    assert header(**{"a": 1, "": 1}) == 'a, ""'
    many = header(**{f"{index}{'世' * 500}": 1 for index in range(200)})
    assert len(many) < 2500
    assert many.endswith(", +more")


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("allowed_token_ids", [5]),
        ("grammar", 'root ::= "a"'),
        ("mirostat", 2),
        ("bad_words", [""]),
        ("repeat_penalty", 0),
        ("repetition_detection", {"max_pattern_size": 2, "min_count": 1}),
        ("repetition_detection", {"max_pattern_size": 10**6, "min_count": 2}),
        ("thinking_token_budget", -2),
        ("truncate_prompt_tokens", 0),
        ("prompt_logprobs", 21),
    ],
)
def test_what_would_change_the_answer_is_honored_or_refused_by_name(pods, path, name, value):
    response = pods.http.post(path, json=BODIES[path] | {name: value})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{name}: ")


def test_llama_cpps_spellings(pods):
    assert chat(pods, extra_body={"n_predict": 3}).usage.completion_tokens == 3
    penalized = chat_text(pods, extra_body={"repetition_penalty": 0.01})
    assert chat_text(pods, extra_body={"repeat_penalty": 0.01}) == penalized != chat_text(pods)
    loops_longer = LOOPS | {"repetition_detection": {"max_pattern_size": 1, "min_count": 20}}
    unlimited = pods.openai.completions.create(
        model="model", prompt="Hi", max_tokens=-1, extra_body=loops_longer
    )
    assert unlimited.usage.completion_tokens == 20
    schema = {"const": {"a": 1}}
    assert json.loads(chat_text(pods, response_format={"type": "json_object", "schema": schema})) == {"a": 1}
    assert json.loads(chat_text(pods, extra_body={"json_schema": schema})) == {"a": 1}
    assert chat_text(pods, temperature=2, seed=-1) != chat_text(pods, temperature=2, seed=-1)


def test_a_loop_ends_with_its_own_finish_reason_in_every_dialect(pods):
    for completion in (chat(pods, extra_body=LOOPS), chat_streamed(pods, extra_body=LOOPS)):
        assert completion.choices[0].finish_reason == "repetition"
    assert chat(pods, extra_body=LOOPS).usage.completion_tokens == 5
    assert chat(pods, extra_body=LOOPS | {"min_tokens": 8}).usage.completion_tokens == 8
    assert (
        pods.http.post("/v1/responses", json=BODIES["/v1/responses"] | LOOPS).json()["status"] == "incomplete"
    )
    message = pods.http.post("/v1/messages", json=BODIES["/v1/messages"] | LOOPS).json()
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("max_tokens", 5)


def test_bad_words_are_banned_with_and_without_a_space(pods, idefics3_tokenizer):
    cat, spaced_cat, spaced_dog = (idefics3_tokenizer.encode(word)[0] for word in ("cat", " cat", " dog"))
    options = {"logit_bias": {cat: 70, spaced_cat: 100, spaced_dog: 40}, "max_tokens": 4}
    assert chat_text(pods, **options).split() == ["cat"] * 4
    assert chat_text(pods, **options, extra_body={"bad_words": ["cat"]}).split() == ["dog"] * 4
    assert "cat cat" not in chat_text(pods, **options, extra_body={"bad_words": ["cat cat"]})


def test_truncation_keeps_the_end_of_a_prompt_of_any_length(pods):
    def complete(prompt, **extra_body):
        return pods.openai.completions.create(
            model="model", prompt=prompt, temperature=0, extra_body=extra_body
        )

    token_ids = list(range(100, 5100))
    truncated = complete(token_ids, truncate_prompt_tokens=9)
    assert (truncated.usage.prompt_tokens, truncated.choices) == (9, complete(token_ids[-9:]).choices)
    fitted = complete(token_ids, truncate_prompt_tokens=-1, max_tokens=4000, **LOOPS)
    assert fitted.usage.prompt_tokens == 96

    question = user(image_part(image_files.noise(78)), "What is it?")
    alone = chat(pods, messages=[question])
    options = {"truncate_prompt_tokens": alone.usage.prompt_tokens - 1}
    history = [
        user(image_part(image_files.noise(79)), "word " * 5000),
        {"role": "assistant", "content": "So"},
    ]
    expected = chat_text(pods, messages=[question], extra_body=options)
    assert chat_text(pods, messages=[*history, question], extra_body=options) == expected
