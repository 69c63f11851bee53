"""The limits on JSON from clients."""

import json

import pytest

from triptych.core.errors import InvalidRequest
from triptych.core.json_text import check_json_limits, read_json, read_json_object


def test_depth_limit_is_exact():
    assert read_json("[" * 64 + "]" * 64, max_depth=64)
    with pytest.raises(ValueError, match="more than 64 levels"):
        read_json("[" * 65 + "]" * 65, max_depth=64)


@pytest.mark.parametrize("offset", range(6))
def test_brackets_and_escapes_in_strings_are_ignored_at_any_chunk_boundary(offset):
    long_string = "x" * offset + '\\"[[' * 150_000
    value = [long_string, ["\\"]]
    assert read_json(json.dumps(value), max_depth=2) == value
    with pytest.raises(ValueError, match="levels"):
        read_json(json.dumps([*value, [[]]]), max_depth=2)


def test_too_many_values_are_rejected_before_parsing():
    with pytest.raises(ValueError, match="more than 500,000 values"):
        read_json("[" + "0," * 500_000, max_depth=64)


@pytest.mark.parametrize("text", ["[]", "{", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}'])
def test_field_must_hold_a_valid_object(text):
    with pytest.raises(InvalidRequest, match=r"^tools: "):
        read_json_object(text, "tools", max_depth=64)


def test_digits_are_bounded_outside_strings_only():
    digits = "9" * 4000
    with pytest.raises(ValueError, match="more than 8,000,000 digits"):
        read_json("[" + f"{digits}," * 2001, max_depth=64)
    assert read_json(f'"{digits * 2001}"', max_depth=64)


def test_bytes_are_checked_as_their_text_is():
    text = json.dumps(["🦩[é" * 50_000, [[]]], ensure_ascii=False).encode()
    check_json_limits(text, max_depth=3)
    with pytest.raises(ValueError, match="levels"):
        check_json_limits(text, max_depth=2)


@pytest.mark.parametrize("emoji", ["🦩", r"\ud83e\udda9"])
def test_only_strings_beyond_latin_1_count_as_text(monkeypatch, emoji):
    monkeypatch.setattr("triptych.core.json_text.MAX_TEXT_BYTES", 600_000)
    base64 = r"AAAA\u002B" * 200_000
    text = "a\\n" * 149_000 + emoji
    check_json_limits(f'["{text}", "{base64}", "{text}"]'.encode(), max_depth=1)
    with pytest.raises(ValueError, match="of text"):
        check_json_limits(f'["{text}", "{text}", "{emoji}{"a" * 5000}"]'.encode(), max_depth=1)
