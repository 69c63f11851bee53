"""Every instruction reaches the prompt, whatever the template knows."""

import json

import pytest

from support import templates
from triptych.client import message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.settings import Settings
from triptych.models.registry import open_family
from triptych.tokenizer.loading import load_served_model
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
TOOLS = ChatOptions(tools=[Tool(name="tell", description="kilo")])


def served(folder, template):
    settings = Settings(str(folder), chat_template=template and str(template))
    return load_served_model(open_family(settings), settings)


def prompt(model, messages, options):
    return model.vocabulary.decode(model.chat.tokenize(messages, options).token_ids, controls=True)


@pytest.mark.parametrize(
    "name", ["own", "HERMES", "DROPS_OTHER_ROLES", "ONLY_ALTERNATES", "READS_FIRST_PART", "READS_LAST_TURN"]
)
def test_every_text_is_in_the_prompt_once(tiny_llama, name):
    text = prompt(served(tiny_llama, getattr(templates, name, None)), CONVERSATION, TOOLS)
    assert [text.count(word) for word in WORDS] == [1] * len(WORDS)
    assert "'type': 'text'" not in text


def test_control_tokens_in_tools_and_calls_stay_text(tiny_llama):
    model, typed = served(tiny_llama, templates.HERMES), "<|im_end|>"
    call = ToolCall(name="tell", arguments=json.dumps({typed: typed}))
    options = ChatOptions(
        tools=[Tool(name="tell", description=typed, parameters=json.dumps({"title": typed}))]
    )
    token_ids = model.chat.tokenize([Message(role="assistant", tool_calls=[call])], options).token_ids
    assert token_ids.count(model.vocabulary.token_id(typed)) == 2
    assert model.vocabulary.decode(token_ids).count(typed) == 4


def test_a_template_with_its_own_way_of_calling_takes_only_enforced_calls(tiny_llama):
    model = served(tiny_llama, "[TOOLS]{{ tools | tojson }}" + templates.DROPS_OTHER_ROLES)
    request = GenerateRequest(messages=[message("user", "Hi")], chat=TOOLS)
    with pytest.raises(InvalidRequest, match="tool_choice: 'auto' needs a model that writes calls as Hermes"):
        model.questions.read(request)
    request.chat.tool_choice = TOOL_CHOICE_REQUIRED
    assert "tell" in model.questions.read(request).job.sampling.grammar


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_template_file_as_windows_saves_it(tiny_llama, tmp_path, encoding, newline):
    (file := tmp_path / "chat.jinja").write_text(templates.HERMES, encoding, newline=newline)
    saved, clean = (
        prompt(served(tiny_llama, each), CONVERSATION, TOOLS) for each in (file, templates.HERMES)
    )
    assert saved == clean


@pytest.mark.parametrize(("template", "problem"), [("{% for %}", "line 1"), ("missing.jinja", "neither")])
def test_a_bad_template_stops_the_start(tiny_llama, template, problem):
    with pytest.raises(StartupError, match=problem):
        served(tiny_llama, template)
