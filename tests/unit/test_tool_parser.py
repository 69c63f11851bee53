"""Tool calls are extracted from streamed text wherever its chunks are cut."""

import json

import pytest

from triptych.tokenizer.parsers.tool_formats import PLAIN_JSON
from triptych.tokenizer.parsers.tool_parser import ToolCallRules, make_tool_parser

ARGUMENTS = {"text": 'a } " </tool_call> \\', "list": [{"n": 1}]}
CALL = json.dumps({"name": "note", "arguments": ARGUMENTS})


def parse(output, chunk_size, rules):
    parser = make_tool_parser(ToolCallRules(parameters={"note": {}}, **rules))
    content = ""
    names = []
    arguments = []
    for start in range(0, len(output), chunk_size):
        end = start + chunk_size
        text, deltas = parser.push(output[start:end], is_last=end >= len(output))
        content += text
        for delta in deltas:
            if delta.id:
                names.append(delta.name)
                arguments.append("")
            arguments[delta.index] += delta.arguments
    return content, list(zip(names, map(json.loads, arguments), strict=True))


@pytest.mark.parametrize("chunk_size", [1, 3, 7, 1000])
@pytest.mark.parametrize(
    ("output", "rules", "content", "calls"),
    [
        ("1 < 2, <tool> \n", {}, "1 < 2, <tool> \n", []),
        (f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n", {}, "Sure.", [("note", ARGUMENTS)]),
        (f"<tool_call>{CALL}</tool_call>\n" * 2, {}, "", [("note", ARGUMENTS)] * 2),
        (f"<tool_call>{CALL}</tool_call>\n" * 2, {"allows_parallel": False}, "", [("note", ARGUMENTS)]),
        (f"<tool_call>{CALL}", {}, "", [("note", ARGUMENTS)]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "x"}</tool_call>', {}, "", [("x", {"a": 1})]),
        ('<tool_call>{"name": "x"}</tool_call>', {}, "", [("x", {})]),
        ("Write <tool_call>so</tool_call>.", {}, "Write <tool_call>so</tool_call>.", []),
        (f"{CALL}\n{CALL}", {"format": PLAIN_JSON, "is_required": True}, "", [("note", ARGUMENTS)] * 2),
    ],
)
def test_output_parses_the_same_at_any_chunk_size(output, rules, content, calls, chunk_size):
    assert parse(output, chunk_size, rules) == (content, calls)
