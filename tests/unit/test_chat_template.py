"""Every text of a conversation reaches the prompt, whatever the chat template supports."""

import json

import pytest

from support import templates
from support.tokenizing import InProcessTokenizer
from triptych.client import message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.settings import Settings
from triptych.models.registry import open_family
from triptych.v1.content_pb2 import TOOL_CHOICE_REQUIRED, ChatOptions, Message, Tool, ToolCall
from triptych.v1.inference_pb2 import GenerateRequest

CONVERSATION = [
    message("system", "alpha", "bravo"),
    message("developer", "charlie"),
    message("user", "delta", "echo"),
    Message(role="assistant", tool_calls=[ToolCall(id="1", name="foxtrot", arguments='{"at": "golf"}')]),
    message("tool", "hotel"),
    Message(role="tool"),
    message("system", "india"),
    message("user", "juliett"),
]
WORDS = ["alpha", "bravo", "charlie", "delta", "echo", "foxtrot", "golf", "hotel", "india", "juliett", "kilo"]
WITH_TOOL = ChatOptions(tools=[Tool(name="lookup", description="kilo")])


def load(folder, template):
    settings = Settings(str(folder), chat_template=template and str(template))
    return InProcessTokenizer(open_family(settings), settings)


def tokenize(tokenizer, messages, options):
    prompt, _ = tokenizer.served.chat.prompt_builder.build(messages, options)
    return prompt.token_ids


def render(tokenizer):
    token_ids = tokenize(tokenizer, CONVERSATION, WITH_TOOL)
    return tokenizer.vocabulary.decode(token_ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    "name", ["own", "HERMES", "DROPS_OTHER_ROLES", "ONLY_ALTERNATES", "READS_FIRST_PART", "READS_LAST_TURN"]
)
def test_every_text_is_in_the_prompt_once(tiny_llama, name):
    text = render(load(tiny_llama, getattr(templates, name, None)))
    assert [text.count(word) for word in WORDS] == [1] * len(WORDS)
    assert "'type': 'text'" not in text


def test_special_tokens_in_tools_and_calls_stay_text(tiny_llama):
    tokenizer = load(tiny_llama, templates.HERMES)
    typed = "<|im_end|>"
    call = ToolCall(name="lookup", arguments=json.dumps({typed: typed}))
    tool = Tool(name="lookup", description=typed, parameters=json.dumps({"title": typed}))
    token_ids = tokenize(tokenizer, [Message(role="assistant", tool_calls=[call])], ChatOptions(tools=[tool]))
    assert token_ids.count(tokenizer.vocabulary.token_id(typed)) == 2
    assert tokenizer.vocabulary.decode(token_ids).count(typed) == 4


def test_a_template_with_its_own_call_format_takes_only_required_calls(tiny_llama):
    tokenizer = load(tiny_llama, "[TOOLS]{{ tools | tojson }}" + templates.DROPS_OTHER_ROLES)
    request = GenerateRequest(messages=[message("user", "Hi")], chat=WITH_TOOL)
    with pytest.raises(InvalidRequest, match="tool_choice: 'auto' needs --tool-call-parser"):
        tokenizer.input_processor.build_request(request)
    request.chat.tool_choice = TOOL_CHOICE_REQUIRED
    assert "lookup" in tokenizer.input_processor.build_request(request).sampling.grammar


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_file_as_windows_saves_it(tiny_llama, tmp_path, encoding):
    file = tmp_path / "chat.jinja"
    file.write_text(templates.HERMES, encoding, newline="\r\n")
    assert render(load(tiny_llama, file)) == render(load(tiny_llama, templates.HERMES))


@pytest.mark.parametrize(("template", "problem"), [("{% for %}", "line 1"), ("missing.jinja", "neither")])
def test_a_bad_template_is_a_startup_error(tiny_llama, template, problem):
    with pytest.raises(StartupError, match=problem):
        load(tiny_llama, template)
