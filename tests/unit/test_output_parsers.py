"""Reasoning and the tool calls of every format are parsed the same wherever the text is cut."""

import json
import random

import pytest

from triptych.core.settings import DECLARATIONS
from triptych.tokenizer.parsers.reasoning import REASONING_FORMATS, ReasoningParser, ReasoningRules
from triptych.tokenizer.parsers.tool_formats import (
    GEMMA,
    HERMES,
    LLAMA_JSON,
    MISTRAL,
    PYTHONIC,
    QWEN_XML,
    TOOL_CALL_FORMATS,
)
from triptych.tokenizer.parsers.tool_parser import ToolCallRules, make_tool_parser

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
        tool_parser = make_tool_parser(ToolCallRules(call_format, parameters={"f": SCHEMA}))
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


CALL = '{"name": "f", "parameters": {"count": 1}}'
ONE = ["f", '{"count": 1}']


@pytest.mark.parametrize(
    ("output", "call_format", "content", "calls"),
    [
        (f"Sure. {CALL}; {CALL};\nDone.", LLAMA_JSON, "Sure.\nDone.", [ONE, ONE]),
        ('{"type": "function", "name": "f", "parameters": {"count": "1"}}', LLAMA_JSON, "", [ONE]),
        ('[{"parameters": {"count": 1}, "name": "f"}, {"name": "f"}]', LLAMA_JSON, "", [ONE, ["f", "{}"]]),
        ('{"name": "f", "parameters": {"text": "It was', LLAMA_JSON, "", [["f", '{"text": "It was']]),
        (
            '[TOOL_CALLS]f[ARGS]{"count": 1}[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"count": 1}',
            MISTRAL,
            "",
            [ONE, ONE],
        ),
        ('So:[TOOL_CALLS]f{"count": 1} Done.', MISTRAL, "So: Done.", [ONE]),
        ('[TOOL_CALLS] [{"name": "f", "arguments": {"count": 1}, "id": "a1"}]', MISTRAL, "", [ONE]),
        ('[TOOL_CALLS][{"name": "f", "arguments": "{\\"count\\": 1}"}]', MISTRAL, "", [ONE]),
        ("[f(count=1), f()] So.", PYTHONIC, " So.", [ONE, ["f", "{}"]]),
        ("[f(from=cm, a=(true, None),)]", PYTHONIC, "", [["f", '{"from": "cm", "a": [true, null]}']]),
        ("[f(text='\\d \\ud83d\\ude00')]", PYTHONIC, "", [["f", '{"text": "\\\\d \U0001f600"}']]),
        (CALL, PYTHONIC, "", [ONE]),
    ],
)
def test_calls_that_no_tag_ends(output, call_format, content, calls):
    assert parse(output, call_format) == ("", content, calls)


@pytest.mark.parametrize("call_format", [LLAMA_JSON, PYTHONIC, MISTRAL])
@pytest.mark.parametrize(
    "output",
    [
        '{"name": "Ann", "parameters": {"count": 1}} ',
        '[{"parameters": {}, "name": "Ann"}]',
        '{"name": "f", "age": 3}',
        "See [g(count=1)], [f(1)] and [TOOL_CALLS] { [",
    ],
)
def test_text_that_only_resembles_a_call_stays_text(output, call_format):
    assert parse(output, call_format) == ("", output, [])


def test_text_with_brackets_is_not_held_back():
    parser = make_tool_parser(ToolCallRules(PYTHONIC, parameters={"f": SCHEMA}))
    assert parser.push('See [this link] and {"age": 3, "name"') == (
        'See [this link] and {"age": 3, "name"',
        [],
    )


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("count", '"007"', 7),
        ("count", '"many"', "many"),
        ("count", '"[\\"\\ud800\\"]"', '["\ud800"]'),
        ("flag", '"true"', True),
        ("items", '"[1, 2]"', [1, 2]),
        ("text", "1.10", "1.10"),
        ("text", '{"a": [1]}', '{"a": [1]}'),
        ("text", "null", None),
        ("note", '"null"', "null"),
        ("unlisted", '"5"', "5"),
    ],
)
def test_json_values_take_the_type_in_the_schema(name, written, value):
    call = f'{{"name": "f", "arguments": {{"a,:": {{"count": "1"}}, "{name}" : {written} }}}}'
    _, _, [(_, arguments)] = parse(f"<tool_call>{call}</tool_call>", HERMES)
    assert repr(json.loads(arguments)) == repr({"a,:": {"count": "1"}, name: value})


def test_gemmas_bare_words_take_the_type_in_the_schema():
    _, _, [(_, arguments)] = parse('<|tool_call>call:f{text:007,count:007,flag:<|"|>true<|"|>}', GEMMA)
    assert json.loads(arguments) == {"text": "007", "count": 7, "flag": True}


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=count>", "</parameter>"),
    *("<|tool_call>", "<tool_call|>", "call:f", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", "[f(", "a="),
    *(
        '{"name": "f"',
        ', "arguments": ',
        '{"parameters"',
        '"count": ',
        "\n",
        "  ",
        "007",
        "é",
        *"f{}[](),;:'\"\\<",
    ),
]


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def json_calls(calls, key="arguments"):
    return [json.dumps({"name": "f", key: each}) for each in calls]


def xml_values(arguments):
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}


def python_call(arguments):
    return f"f({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


WRITERS = [
    (HERMES, lambda calls: "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in json_calls(calls))),
    (QWEN_XML, lambda calls: "\n".join(xml_call(**xml_values(each)) for each in calls)),
    (GEMMA, lambda calls: "".join(f"<|tool_call>call:f{gemma_value(each)}<tool_call|>" for each in calls)),
    (MISTRAL, lambda calls: "".join(f"[TOOL_CALLS]f[ARGS]{json.dumps(each)}" for each in calls)),
    (MISTRAL, lambda calls: f"[TOOL_CALLS][{', '.join(json_calls(calls))}]"),
    (LLAMA_JSON, lambda calls: "; ".join(json_calls(calls, "parameters"))),
    (PYTHONIC, lambda calls: f"[{', '.join(map(python_call, calls))}]"),
]


@pytest.mark.parametrize(("call_format", "write"), WRITERS)
def test_random_calls_come_back_as_written_however_they_are_cut(call_format, write):
    generator = random.Random(0)
    # XML has no escapes, so a value cannot hold its closing tags at every place.
    fragments = [each for each in FRAGMENTS if each not in ("</parameter>", "</function>")]

    def arguments():
        text = "".join(generator.choices(fragments, k=5))
        values = {
            "text": text,
            "count": generator.randint(-9, 9),
            "flag": False,
            "items": [{"a": text}, None],
        }
        return dict(generator.sample(sorted(values.items()), generator.randint(0, 4)))

    for _ in range(8):
        calls = [arguments() for _ in range(generator.randint(1, 3))]
        reasoning, content, parsed = parse(
            f"<think>\nHm.</think>\n\nSure.\n{write(calls)} Done.", call_format
        )
        assert (reasoning, content) == ("Hm.", "Sure. Done.")
        assert [json.loads(text) for _, text in parsed] == calls


@pytest.mark.parametrize(("call_format", "write"), WRITERS)
def test_damaged_calls_are_parsed_the_same_however_they_are_cut(call_format, write):
    generator = random.Random(0)
    for _ in range(40):
        output = write([{"count": "1", "text": 2}, {}])
        for _ in range(generator.randint(0, 3)):
            start = generator.randrange(len(output))
            output = output[:start] + generator.choice(FRAGMENTS) + output[start + generator.randint(0, 4) :]
        parse(output[: generator.randint(len(output) // 2, len(output) + 20)], call_format)


@pytest.mark.parametrize(
    ("setting", "formats"), [("reasoning_parser", REASONING_FORMATS), ("tool_call_parser", TOOL_CALL_FORMATS)]
)
def test_the_flags_offer_exactly_the_formats(setting, formats):
    assert set(DECLARATIONS[setting].parse.choices) - {"none"} == set(formats)
