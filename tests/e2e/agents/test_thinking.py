"""A thinking budget and the reasoning's fields, on a model that would think for ever."""

import anthropic
import pytest

from support.chat_api import chat, chat_streamed, user
from support.scripted_model import ENDLESS_THOUGHT

pytestmark = pytest.mark.slow
THREE_THOUGHTS = (ENDLESS_THOUGHT * 3).strip()


def test_a_budget_ends_the_reasoning_and_a_form_binds_what_follows(server):
    [unlimited] = chat(server, model="agent").choices
    assert (unlimited.finish_reason, unlimited.message.content) == ("length", "")
    options = {"thinking_token_budget": 3, "structured_outputs": {"choice": ["yes"]}}
    whole = chat(server, model="agent", extra_body=options)
    assert whole.usage.completion_tokens_details.reasoning_tokens == 3
    for completion in (whole, chat_streamed(server, model="agent", extra_body=options)):
        message = completion.choices[0].message
        assert (message.reasoning, message.content) == (THREE_THOUGHTS, "yes")
    hidden = chat(server, model="agent", extra_body=options | {"include_reasoning": False})
    assert hidden.choices[0].message.to_dict() == {"role": "assistant", "content": "yes", "refusal": None}


def test_anthropics_budget_tokens_is_enforced(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    thinking = {"type": "enabled", "budget_tokens": 3}
    message = client.messages.create(model="agent", max_tokens=6, messages=[user("Hi")], thinking=thinking)
    assert message.content[0].thinking == THREE_THOUGHTS
