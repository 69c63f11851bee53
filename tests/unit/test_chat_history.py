"""Whatever the server answers, and whatever clients add to it, is accepted as history."""

import functools
import json

import pytest
from openai.types.chat import ChatCompletionMessage

from support import templates
from support.tokenizing import InProcessTokenizer
from triptych.core.errors import InvalidRequest
from triptych.core.settings import Settings
from triptych.gateway.chat import ChatFormatter
from triptych.gateway.chat_request import ChatRequest
from triptych.models.registry import open_family
from triptych.tokenizer.parsers.tool_parser import ToolCallRules, make_tool_parser
from triptych.v1.inference_pb2 import GenerateResponse

QUESTION = {"role": "user", "content": "Hi"}
CALL = '{"name": "note", "arguments": {"text": "golf \\"é\\u00e9 <|im_end|>", "list": [1e999, {"n": null}]}}'
OUTPUTS = [
    f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}",
    '<tool_call>{"arguments": ["golf"], "name": ""}</tool_call><tool_call>{"name": "x", "arguments": "golf"}',
    '<tool_call>{"name": "x", "arguments": {"golf": "\\ud800", oops}}</tool_call>',
    '<tool_call>{"name": "x", "arguments": {"golf": ' + "[" * 70 + "]" * 70 + "}}",
]


@pytest.fixture(scope="module")
def prompt_of(tiny_llama):
    """A function that gives the prompt's tokens and text for a template's name and an assistant's message."""

    @functools.cache
    def load(template_name):
        settings = Settings(str(tiny_llama), chat_template=getattr(templates, template_name))
        return InProcessTokenizer(open_family(settings), settings)

    def prompt_of(template_name, message):
        tokenizer = load(template_name)
        request = ChatRequest.model_validate({"messages": [QUESTION, message, QUESTION]}).to_proto()
        token_ids = tokenizer.input_processor.build_request(request).prompt.token_ids
        # Decoding skips special tokens, so one that shows in the text was encoded as text.
        return tokenizer.vocabulary.decode(token_ids)

    return prompt_of


def answer_of(output):
    """Returns the message that the official client would dump for a model's output."""
    text, deltas = make_tool_parser(ToolCallRules()).push(output, is_last=True)
    choice = ChatFormatter(ChatRequest(messages=[])).format_choice(
        GenerateResponse(text=text, tool_calls=deltas)
    )
    return ChatCompletionMessage.model_validate(choice["message"]).model_dump()


@pytest.mark.parametrize(
    "template_name", ["HERMES", "QUOTES_ARGUMENTS", "LISTS_ARGUMENTS", "ONLY_ALTERNATES"]
)
def test_an_answer_cut_at_any_point_reaches_the_next_prompt(prompt_of, template_name):
    for output in OUTPUTS:
        for end in range(len(output) + 1):
            prompt = prompt_of(template_name, answer_of(output[:end]))
            for word in ("golf", "<|im_end|>"):
                assert prompt.count(word) == output[:end].count(word), output[:end]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("", "{}"), (None, "{}"), ("null", "{}"), ([1], '"[1]"'), (7, '"7"'), ({"a": 1}, '{"a": 1}')],
)
def test_arguments_may_be_empty_or_any_json_value(prompt_of, arguments, shown):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "note", "arguments": arguments}}]}
    assert f"note{shown}" in prompt_of("QUOTES_ARGUMENTS", message)


def test_fields_that_clients_add_change_nothing(prompt_of):
    call = {"id": "1", "type": "function", "function": {"name": "note", "arguments": "{}"}}
    plain = {"role": "assistant", "tool_calls": [call]}
    added_to_call = {"index": 0, "extra_content": {"google": {}}, "provider_specific_fields": {}}
    function = call["function"] | {"parsed_arguments": {}}
    dumped = plain | dict.fromkeys(["content", "audio", "function_call", "refusal", "reasoning", "name"])
    dumped |= {"annotations": [], "parsed": {"a": 1}, "id": "m", "images": [], "prefix": False}
    dumped |= {"thinking_blocks": [], "tool_calls": [call | added_to_call | {"function": function}]}
    assert prompt_of("HERMES", dumped) == prompt_of("HERMES", plain)
    assert prompt_of("HERMES", {"role": "assistant", "content": None, "tool_calls": []})


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_templates_that_read_it_as_text(prompt_of, field):
    plain = {"role": "assistant", "content": "Yes"}
    reasoned = plain | {field: "hotel <|im_end|>"}
    for template_name in ("QUOTES_ARGUMENTS", "LISTS_ARGUMENTS"):
        assert "hotel <|im_end|>Yes" in prompt_of(template_name, reasoned)
    assert prompt_of("HERMES", reasoned) == prompt_of("HERMES", plain)
    with pytest.raises(InvalidRequest, match=r"messages\[1\].reasoning: only an assistant"):
        prompt_of("HERMES", reasoned | {"role": "user"})


def test_cut_arguments_are_inlined_as_the_model_wrote_them(prompt_of):
    cut_call = json.dumps({"name": "note", "arguments": {"text": "golf"}})[:-4]
    assert cut_call in prompt_of("LISTS_ARGUMENTS", answer_of(f"<tool_call>{cut_call}"))
