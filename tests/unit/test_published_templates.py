"""The formats are found from published chat templates, which the package trl collects."""

import json
import os

import pytest
import transformers

from support.models import SMOLLM, folder_of
from support.programs import require_clients
from triptych.core.settings import Settings
from triptych.tokenizer.chat.conversation import ChatMessage, ToolCall
from triptych.tokenizer.chat.reasoning import find_reasoning_format
from triptych.tokenizer.chat.template import ChatTemplate, TemplateOptions
from triptych.tokenizer.parsers import tool_formats
from triptych.tokenizer.parsers.reasoning import REASONING_FORMATS
from triptych.tokenizer.parsers.tool_parser import ToolCallRules, make_tool_parser

pytestmark = pytest.mark.slow
PARAMETERS = {"type": "object", "properties": {"count": {"type": "integer"}, "text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "note", "description": "", "parameters": PARAMETERS}}]
ARGUMENTS = {"count": 3, "text": "  007"}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(folder_of(SMOLLM))


@pytest.mark.parametrize(
    ("name", "call_format", "reasoning_parser"),
    [
        ("qwen2_5", "HERMES", None),
        ("qwen3", "HERMES", "qwen3"),
        ("qwen3_vl", "HERMES", None),
        ("qwen3_coder", "QWEN_XML", None),
        ("qwen3_5_think", "QWEN_XML", "qwen3"),
        ("gemma3", "HERMES", None),
        ("gemma4", "GEMMA", "gemma4"),
        ("llama3_1", "LLAMA_JSON", None),
        ("llama3_2", "LLAMA_JSON", None),
        ("lfm2_2_5", "PYTHONIC", "qwen3"),
        ("mistral_7b_v0_3", "MISTRAL_LIST", None),
        ("mistral_nemo", "MISTRAL_LIST", None),
        ("mistral_medium_3_5", "MISTRAL", "mistral"),
    ],
)
def test_what_a_template_writes_is_parsed_and_taken_back(tokenizer, name, call_format, reasoning_parser):
    [path] = require_clients().glob(f"lib/*/site-packages/trl/chat_templates/{name}.jinja")
    template = ChatTemplate(tokenizer, path.read_text(), {})
    assert template.tool_call_format is getattr(tool_formats, call_format)
    assert find_reasoning_format(template, Settings()) is REASONING_FORMATS.get(reasoning_parser)

    question = ChatMessage("user", ("Hi",))
    prompt, _ = template.render([question], TemplateOptions(TOOLS))
    for num_calls in (1, 2):
        calls = tuple(ToolCall(f"call_{index}", "note", ARGUMENTS) for index in range(num_calls))
        answer = ChatMessage("assistant", (), calls, reasoning="Hmm")
        results = [ChatMessage("tool", (f"result of {call.id}",), tool_call_id=call.id) for call in calls]
        text, _ = template.render([question, answer, *results], TemplateOptions(TOOLS))
        parser = make_tool_parser(ToolCallRules(template.tool_call_format, parameters={"note": PARAMETERS}))
        prompt_length = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        _, deltas = parser.push(text[prompt_length:], is_last=True)
        arguments = ["".join(each.arguments for each in deltas if each.index == index) for index in (0, 1)]
        assert list(map(json.loads, filter(None, arguments))) == [ARGUMENTS] * num_calls
        assert text.count("result of") == num_calls
        assert ("Hmm" in text) == bool(reasoning_parser)
        assert ("<tool_response>" in text) == (call_format in ("HERMES", "QWEN_XML"))
