import json

import pytest

from triptych.core.errors import InvalidRequest
from triptych.core.json_text import read_json, read_json_object


def test_depth_is_counted_exactly():
    assert read_json("[" * 64 + "]" * 64, 64)
    with pytest.raises(ValueError, match="more than 64 levels"):
        read_json("[" * 65 + "]" * 65, 64)


@pytest.mark.parametrize("shift", range(6))
def test_brackets_and_escapes_in_strings_do_not_count_wherever_a_piece_ends(shift):
    value = ["x" * shift + '\\"[[' * 150_000, ["\\"]]
    assert read_json(json.dumps(value), 2) == value
    with pytest.raises(ValueError, match="levels"):
        read_json(json.dumps([*value, [[]]]), 2)


def test_too_many_values_are_refused_before_they_are_built():
    with pytest.raises(ValueError, match="more than 500,000 values"):
        read_json("[" + "0," * 500_000, 64)


@pytest.mark.parametrize("text", ["[]", "{", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}'])
def test_a_field_must_hold_a_sound_object(text):
    with pytest.raises(InvalidRequest, match=r"^tools: "):
        read_json_object(text, "tools", 64)
