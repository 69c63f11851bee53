"""A large JSON response is written in pieces, and reads as the same JSON."""

import json

from triptych.gateway.json_response import json_response


def body(length, array):
    """Returns a body whose arrays are made by `array`: `list` or `iter`."""
    entries = [{"token": "é\n", "top": [{"bytes": [index]}], "empty": {}} for index in range(length)]
    choices = [{"content": array(entries), "offsets": array(range(length)), "none": array([])} for _ in "ab"]
    return {"id": None, "choices": array(choices), "texts": array(['"'] * length)}


def as_json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def test_small_body_is_sent_at_once():
    response = json_response(body(300, iter))
    assert response.body == as_json(body(300, list))
    assert response.headers["content-length"] == str(len(response.body))


async def test_large_body_is_sent_in_bounded_pieces():
    pieces = [piece async for piece in json_response(body(10_000, iter)).body_iterator]
    assert b"".join(pieces) == as_json(body(10_000, list))
    assert max(map(len, pieces)) < 140_000


def test_elements_are_made_only_as_the_client_reads():
    numbers = iter(range(10**6))
    json_response({"numbers": numbers})
    assert next(numbers) < 30_000
