import json

import pytest

from triptych.tokenizer.chat.call_parser import CallParser, CallRules

ARGUMENTS = {"text": 'a } " </tool_call> \\', "list": [{"n": 1}]}
CALL = json.dumps({"name": "note", "arguments": ARGUMENTS})


def parse(answer, step, **rules):
    parser, text, calls = CallParser(CallRules(**rules)), "", []
    for start in range(0, len(answer), step):
        piece, deltas = parser.push(answer[start : start + step], last=start + step >= len(answer))
        text += piece
        for delta in deltas:
            calls += [[delta.name, ""]] if delta.id else []
            calls[delta.index][1] += delta.arguments
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("step", [1, 3, 7, 1000])
@pytest.mark.parametrize(
    ("answer", "rules", "text", "calls"),
    [
        ("1 < 2, <tool> \n", {}, "1 < 2, <tool> \n", []),
        (f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n", {}, "Sure.", [("note", ARGUMENTS)]),
        (f"<tool_call>{CALL}</tool_call>\n" * 2, {}, "", [("note", ARGUMENTS)] * 2),
        (f"<tool_call>{CALL}</tool_call>\n" * 2, {"several": False}, "", [("note", ARGUMENTS)]),
        (f"<tool_call>{CALL}", {}, "", [("note", ARGUMENTS)]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "x"}</tool_call>', {}, "", [("x", {"a": 1})]),
        ('<tool_call>{"name": "x"}</tool_call>', {}, "", [("x", {})]),
        ("Write <tool_call>so</tool_call>.", {}, "Write <tool_call>so</tool_call>.", []),
        (f"{CALL}\n{CALL}", {"tagged": False, "only_calls": True}, "", [("note", ARGUMENTS)] * 2),
    ],
)
def test_an_answer_reads_the_same_however_it_is_cut(answer, rules, text, calls, step):
    assert parse(answer, step, **rules) == (text, calls)
