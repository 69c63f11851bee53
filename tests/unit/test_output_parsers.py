"""Reasoning and the tool calls of Qwen3.5 and Gemma 4 are parsed the same wherever the text is cut."""

import json
import random

import pytest

from triptych.core.settings import DECLARATIONS
from triptych.tokenizer.parsers.reasoning import REASONING_FORMATS, ReasoningParser, ReasoningRules
from triptych.tokenizer.parsers.tool_formats import GEMMA, QWEN_XML, TOOL_CALL_FORMATS
from triptych.tokenizer.parsers.tool_parser import ToolCallRules, ToolParser

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"$ref": "#/$defs/Size"},
        "loop": {"$ref": "#/properties/loop"},
        "items": {"type": "array"},
    },
    "$defs": {"Size": {"enum": ["1", "2"]}},
}
CODE = '    if a < b:\n\tprint("</parameter> \\ é </tool_call>")\n\n'


def cuttings(text):
    """Yields the text whole, by characters, and in some random pieces."""
    yield [text]
    yield list(text)
    generator = random.Random(0)
    for _ in range(20):
        cuts = sorted(generator.sample(range(len(text)), len(text) // 5))
        yield [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def parse(output, call_format=QWEN_XML, reasoning_format="qwen3", is_open=False):
    """Returns the reasoning, content and calls of an output, having checked that no cutting changes them."""
    results = []
    for pieces in cuttings(output):
        rules = ReasoningRules(REASONING_FORMATS[reasoning_format], is_open)
        reasoning_parser = ReasoningParser(rules, call_format.start)
        tool_parser = ToolParser(ToolCallRules(call_format, parameters={"f": SCHEMA}))
        result = {"reasoning": "", "content": "", "calls": []}
        for piece, is_last in [*((piece, False) for piece in pieces), ("", True)]:
            reasoning, text = reasoning_parser.push(piece, is_last)
            content, deltas = tool_parser.push(text, is_last)
            result["reasoning"] += reasoning
            result["content"] += content
            for delta in deltas:
                if delta.id:
                    result["calls"].append([delta.name, ""])
                result["calls"][delta.index][1] += delta.arguments
        results.append(tuple(result.values()))
    assert all(result == results[0] for result in results)
    return results[0]


def xml_call(**values):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("output", "options", "reasoning", "content"),
    [
        ("<think>\nOne.\n\nTwo.\n</think>\n\nYes. </think>", {}, "One.\n\nTwo.", "Yes. </think>"),
        ("One </thin> 1 < 2\n</think>\n\nYes.", {"is_open": True}, "One </thin> 1 < 2", "Yes."),
        ("It never ends </th", {"is_open": True}, "It never ends </th", ""),
        (" Write <think>so</think>", {}, "", " Write <think>so</think>"),
        ("<thi", {}, "", "<thi"),
        ("<think>\n\n</think>\n\nYes.", {}, "", "Yes."),
        ("<|channel>thought\nOne.<channel|>Yes.", {"reasoning_format": "gemma4"}, "One.", "Yes."),
        ("<|channel>though so<channel|>Yes.", {"reasoning_format": "gemma4"}, "though so", "Yes."),
    ],
)
def test_reasoning(output, options, reasoning, content):
    assert parse(output, **options) == (reasoning, content, [])


def test_a_call_ends_reasoning_that_was_not_closed():
    assert parse(f"I will.\n{xml_call()}", is_open=True) == ("I will.", "", [["f", "{}"]])


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "true", "true"),
        ("text", "", ""),
        ("text", CODE, CODE),
        ("count", "007", 7),
        ("count", "many", "many"),
        ("count", "NaN", "NaN"),
        ("flag", "True", True),
        ("note", "None", None),
        ("note", "12", "12"),
        ("note", '"quoted"', '"quoted"'),
        ("size", "1", "1"),
        ("loop", "1.5", 1.5),
        ("items", '[{"a": "</function>"}]', [{"a": "</function>"}]),
        ("unlisted", "007", "007"),
        ("unlisted", '{"a": 1}', {"a": 1}),
    ],
)
def test_xml_values_take_the_type_in_the_schema(name, written, value):
    _, content, calls = parse(f"Sure.\n\n{xml_call(**{name: written}, last=1)}\n{xml_call()}")
    assert content == "Sure."
    assert [json.loads(arguments) for _, arguments in calls] == [{name: value, "last": 1}, {}]
    assert type(json.loads(calls[0][1])[name]) is type(value)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("{}", {}),
        (
            '{text:<|"|>a, b: {"c"}\n<tool_call|><|"|>,count:-3}',
            {"text": 'a, b: {"c"}\n<tool_call|>', "count": -3},
        ),
        (
            '{a:{b:[1.5,true,null,<|"|><|"|>,{}],<|"|>c d<|"|>:[]}}',
            {"a": {"b": [1.5, True, None, "", {}], "c d": []}},
        ),
        ("{ at : 12:30, 5: five, }", {"at": "12:30", "5": "five"}),
        ("{a:[1,2", {"a": [1, 2]}),
    ],
)
def test_gemma_calls(body, arguments):
    output = f"<|channel>thought\nHm.<channel|>{f'<|tool_call>call:ns:f{body}<tool_call|>' * 2}"
    reasoning, content, calls = parse(output, GEMMA, "gemma4")
    assert (reasoning, content) == ("Hm.", "")
    assert [(name, json.loads(text)) for name, text in calls] == [("ns:f", arguments)] * 2


@pytest.mark.parametrize(
    ("output", "call_format", "arguments"),
    [
        ("<tool_call>\n<function=f>\n<parameter=text>\nIt was cut", QWEN_XML, '{"text": "It was cut'),
        ("<tool_call><function=f><parameter=count>1\n</function>\n</tool_call>", QWEN_XML, '{"count": 1}'),
        ("<tool_call><function=f><parameter=count>1</parameter></tool_call>", QWEN_XML, '{"count": 1}'),
        ('<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>', QWEN_XML, '{"a": 1}'),
        ('<|tool_call>\n{"name": "f", "arguments": {"a": 1}}\n<tool_call|>', GEMMA, '{"a": 1}'),
        ('<|tool_call>call:f{text:<|"|>It was cut', GEMMA, '{"text": "It was cut'),
    ],
)
def test_calls_that_are_cut_short_lack_a_tag_or_are_in_json(output, call_format, arguments):
    assert parse(output, call_format) == ("", "", [["f", arguments]])


@pytest.mark.parametrize(
    ("setting", "formats"), [("reasoning_parser", REASONING_FORMATS), ("tool_call_parser", TOOL_CALL_FORMATS)]
)
def test_the_flags_offer_exactly_the_formats(setting, formats):
    assert set(DECLARATIONS[setting].parse.choices) == set(formats)
