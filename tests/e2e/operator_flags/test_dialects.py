"""Reasoning and API keys in the Responses and Messages APIs."""

from support.chat_api import user

HELLO = {"model": "model", "max_tokens": 5, "messages": [user("Hello")]}


def test_x_api_key_is_accepted_and_a_wrong_one_is_refused_in_anthropics_shape(server):
    assert server.http.post(
        "/v1/messages?beta=true", json=HELLO, headers={"x-api-key": server.api_key}
    ).is_success
    for path in ("/v1/messages", "/llm/v1/messages/count_tokens"):
        refusal = server.http.post(path, json=HELLO, headers={"x-api-key": "wrong"})
        assert (refusal.status_code, refusal.json()["error"]["type"]) == (401, "authentication_error")


def test_thinking_is_turned_off_through_the_template(server):
    def count_messages(**options):
        return server.post("/v1/messages/count_tokens", json=HELLO | options).json()["input_tokens"]

    def count_responses(**options):
        return server.openai.responses.create(
            model="model", input="Hello", max_output_tokens=1, **options
        ).usage.input_tokens

    off = server.post(
        "/tokenize", json={"messages": [user("Hello")], "chat_template_kwargs": {"enable_thinking": False}}
    )
    assert count_messages(thinking={"type": "disabled"}) == off.json()["count"] > count_messages()
    assert count_responses(reasoning={"effort": "none"}) == off.json()["count"] > count_responses()


def test_reasoning_effort_and_enable_thinking_reach_the_template_in_chat(server):
    def count(**options):
        return server.post("/v1/chat/completions", json=HELLO | options).json()["usage"]["prompt_tokens"]

    assert count(reasoning_effort="none") == count(enable_thinking=False) > count(reasoning_effort="low")
    assert count(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}) == count()


def test_strict_parameters_refuses_an_unknown_field(server):
    for path in ("/v1/chat/completions", "/v1/messages"):
        response = server.post(path, json=HELLO | {"novel": 1})
        assert response.json()["error"]["message"] == "novel: this parameter is not supported"
