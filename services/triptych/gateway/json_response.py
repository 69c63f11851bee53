"""Writes a JSON response of any size in pieces, so that it neither stalls the event loop nor fills memory."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi.responses import Response, StreamingResponse

from triptych.core.sizes import KIB
from triptych.gateway.exchange import timings_field

_PIECE_BYTES = 128 * KIB
"""A response up to this size is sent at once, with a Content-Length."""
_ELEMENTS_PER_BATCH = 256
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def json_response(body: dict[str, Any]) -> Response:
    """Returns the response for a JSON object, in which a long array should be an iterator.

    It gets the field `timings` if the request has asked for that.

    An iterator is read only as the client reads. It may be inside objects, and inside the elements of an
    iterator if those are all objects, but not inside a list.
    """
    fragments = _fragments(body | timings_field())
    first_piece = _next_piece(fragments)
    if len(first_piece) < _PIECE_BYTES:
        return Response(first_piece, media_type="application/json")

    async def pieces() -> AsyncIterator[bytes]:
        yield first_piece
        while piece := _next_piece(fragments):
            yield piece
            # A write waits only for a slow client.
            await asyncio.sleep(0)

    return StreamingResponse(pieces(), media_type="application/json")


def _next_piece(fragments: Iterator[str]) -> bytes:
    """Joins fragments until they have `_PIECE_BYTES` or there are no more."""
    piece = bytearray()
    for fragment in fragments:
        piece += fragment.encode()
        if len(piece) >= _PIECE_BYTES:
            break
    return bytes(piece)


def _fragments(value: Any) -> Iterator[str]:
    """Yields the JSON text of a value in fragments."""
    if isinstance(value, Iterator):
        yield from _array_fragments(value)
    elif isinstance(value, dict) and value:
        for index, (name, member) in enumerate(value.items()):
            yield ("," if index else "{") + _ENCODER.encode(name) + ":"
            yield from _fragments(member)
        yield "}"
    else:
        yield _ENCODER.encode(value)


def _array_fragments(elements: Iterator[Any]) -> Iterator[str]:
    yield "["
    for index, element in enumerate(elements):
        if index:
            yield ","
        yield from _fragments(element)
        if not isinstance(element, dict):
            # The encoder is many times faster with a batch of numbers or strings than with each alone.
            while batch := list(itertools.islice(elements, _ELEMENTS_PER_BATCH)):
                yield "," + _ENCODER.encode(batch)[1:-1]
    yield "]"
