"""Checks a serialized protobuf message against the limits before it is parsed.

Parsing holds the GIL, and two bytes on the wire can become a submessage of 60 in memory. protobuf has no
limit of its own on how many there are.
"""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.limits import MAX_JSON_VALUES, MAX_TEXT_BYTES, MAX_TOKENIZE_LENGTH, PARSED_VALUE_BYTES
from triptych.core.sizes import KIB, MIB, format_size

_UNCHECKED_BYTES = 16 * KIB
"""A message of this size is too short to be over any of the limits."""
_FIELDS_PER_TURN = 2048
"""The fields that are read before other calls have their turn on the event loop."""
_MAX_VARINT_BYTES = 10
_MAX_PACKED_BYTES = _MAX_VARINT_BYTES * MAX_TOKENIZE_LENGTH
_PACKED_VALUE_BYTES = 4
_MAX_ENTRY_BYTES = 2 * (1 + _MAX_VARINT_BYTES)
"""The size of a map's entry that has two numbers."""
_MEDIA_FIELD = "url"

# The wire types, from protobuf's "Encoding" guide. The other two are for groups, which proto3 lacks.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}


class _Field(NamedTuple):
    """A field on the wire. Its content is at `start:end`, and `descriptor` is None if it is not read."""

    descriptor: FieldDescriptor | None
    start: int
    end: int


async def check_message(data: bytes, message_type: Descriptor) -> int:
    """Raises `InvalidRequest` if a message has too many fields, too many numbers or too much text.

    Returns about how many more bytes than `data` the parsed message will take.
    """
    if len(data) <= _UNCHECKED_BYTES:
        return 0
    num_fields = 0
    text_bytes = 0
    packed_bytes = 0
    for field in _fields(data, 0, len(data), message_type):
        num_fields += 1
        if num_fields > MAX_JSON_VALUES:
            raise InvalidRequest(f"the message has more than {MAX_JSON_VALUES:,} fields")
        if num_fields % _FIELDS_PER_TURN == 0:
            await asyncio.sleep(0)
        descriptor = field.descriptor
        if descriptor is None or descriptor.type in (descriptor.TYPE_MESSAGE, descriptor.TYPE_BYTES):
            continue
        if descriptor.type != descriptor.TYPE_STRING:
            packed_bytes += field.end - field.start
            if packed_bytes > _MAX_PACKED_BYTES:
                raise invalid(descriptor.name, f"there are more than the limit of {MAX_TOKENIZE_LENGTH}")
        elif descriptor.name != _MEDIA_FIELD or not _is_ascii(data, field.start, field.end):
            text_bytes += field.end - field.start
            if text_bytes > MAX_TEXT_BYTES:
                limit = format_size(MAX_TEXT_BYTES)
                raise InvalidRequest(f"the request has more than the limit of {limit} of text")
    return num_fields * PARSED_VALUE_BYTES + packed_bytes * _PACKED_VALUE_BYTES


def _fields(data: bytes, position: int, end: int, message_type: Descriptor) -> Iterator[_Field]:
    """Yields the fields of the message at `position:end`, each followed by those that it holds."""
    known_fields = message_type.fields_by_number
    while position < end:
        tag, start = _read_varint(data, position, end)
        number, wire_type = divmod(tag, 8)
        descriptor = None
        if wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(data, start, end)
            position = start + length
            descriptor = known_fields.get(number) if number < 2**29 else None
        elif wire_type == _VARINT:
            _, position = _read_varint(data, start, end)
        elif wire_type in _FIXED_SIZES:
            position = start + _FIXED_SIZES[wire_type]
        else:
            raise _damaged()
        if position > end:
            raise _damaged()
        yield _Field(descriptor, start, position)
        inner_type = descriptor.message_type if descriptor else None
        # An ordinary entry of a map counts once, as it does in JSON.
        if inner_type and (position - start > _MAX_ENTRY_BYTES or not inner_type.GetOptions().map_entry):
            yield from _fields(data, start, position, inner_type)


def _is_ascii(data: bytes, start: int, end: int) -> bool:
    # One slice would be a copy of all the media.
    return all(data[offset : min(offset + MIB, end)].isascii() for offset in range(start, end, MIB))


def _read_varint(data: bytes, start: int, end: int) -> tuple[int, int]:
    """Returns the varint at `start`, and the position after it."""
    value = 0
    for position in range(start, min(start + _MAX_VARINT_BYTES, end)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise _damaged()


def _damaged() -> InvalidRequest:
    return InvalidRequest("the message is damaged: it is not in protobuf's wire format")
