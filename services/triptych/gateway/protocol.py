"""The base of every request body, and the bounded types of its fields.

A model's class name is its name in the OpenAPI schema, which is public, and its docstring is the description.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from triptych.core.errors import invalid
from triptych.core.json_text import min_json_length
from triptych.core.limits import (
    MAX_INT32,
    MAX_JSON_FIELD_LENGTH,
    MAX_MESSAGE_PARTS,
    MAX_OBJECT_FIELDS,
    MAX_TEXT_BYTES,
)
from triptych.core.sizes import format_size
from triptych.gateway.errors import from_pydantic_error
from triptych.gateway.unknown_fields import ignore_or_refuse

T = TypeVar("T")

_PART_LISTS = ("content", "tool_calls", "output", "summary")
"""The fields in which a message or a part of any dialect holds further parts."""


@dataclass
class _TextBudget:
    """The validation context of one request, which counts down the bytes of text that it may still have."""

    num_bytes: int = MAX_TEXT_BYTES


def _count_text(num_bytes: int, info: ValidationInfo) -> None:
    if info.context is None:
        return
    info.context.num_bytes -= num_bytes
    if info.context.num_bytes < 0:
        raise ValueError(f"the request has more than the limit of {format_size(MAX_TEXT_BYTES)} of text")


def _check_text(text: str, info: ValidationInfo) -> str:
    """Counts a text, and refuses one with a lone surrogate, which JSON can carry but protobuf cannot."""
    _count_text(len(text), info)
    if not text.isascii():
        try:
            num_bytes = len(text.encode())
        except UnicodeEncodeError:
            raise ValueError("it has half of a surrogate pair, which is not text") from None
        _count_text(num_bytes - len(text), info)
    return text


def _check_media(text: str, info: ValidationInfo) -> str:
    return text if text.isascii() else _check_text(text, info)


def check_json_length(value: Any) -> int:
    """Refuses a value that is too long to pass on as JSON text. Returns a lower bound on its length."""
    length = min_json_length(value)
    if length > MAX_JSON_FIELD_LENGTH:
        raise ValueError(f"it is longer than the limit of {MAX_JSON_FIELD_LENGTH} characters")
    return length


def _check_json_field(value: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    _count_text(check_json_length(value), info)
    return value


def _clamp_to_int32(value: Any) -> Any:
    return min(value, MAX_INT32) if isinstance(value, int | float) else value


def check_num_parts(messages: Any) -> Any:
    """Refuses messages that hold too many parts and tool calls at any depth, before any is validated."""
    lists = [messages] if isinstance(messages, list) else []
    num_parts = 0
    while lists:
        objects = (element for element in lists.pop() if isinstance(element, dict))
        for element in objects:
            nested = [element[name] for name in _PART_LISTS if isinstance(element.get(name), list)]
            num_parts += sum(map(len, nested))
            if num_parts > MAX_MESSAGE_PARTS:
                raise ValueError(f"they have more than the limit of {MAX_MESSAGE_PARTS} parts and tool calls")
            lists += nested
    return messages


def at_most(limit: int) -> BeforeValidator:
    """Returns a validator that refuses a list of more than `limit` elements before any is validated."""

    def check_length(value: Any) -> Any:
        if isinstance(value, list) and len(value) > limit:
            raise ValueError(f"there are more than the limit of {limit}")
        return value

    return BeforeValidator(check_length)


Text = Annotated[str, AfterValidator(_check_text)]
"""A string that can be encoded as UTF-8, and counts towards the request's limit on text."""
MediaText = Annotated[str, AfterValidator(_check_media)]
"""A URL or base64. As long as it is ASCII, only the size of the body bounds it."""
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenLimit = Annotated[Int32, BeforeValidator(_clamp_to_int32)]
"""A limit on an answer's length. One that is past int32 is also past every context, so it is clamped."""
FailFastList = Annotated[list[T], Field(fail_fast=True)]
"""A list whose validation stops at the first bad element, since only one error is reported."""
JsonObject = dict[str, Any]
JsonField = Annotated[JsonObject, AfterValidator(_check_json_field)]
"""A JSON object of a request, such as a schema, that is passed on as text."""


def to_json_text(value: Any) -> str:
    """Serializes a value for a proto field that holds JSON, and None as the empty string.

    Such fields are strings, not `Struct`s, to keep the order of a schema's properties.
    """
    if value is None:
        return ""
    return json.dumps(value, separators=(",", ":"))


class OpenAIBaseModel(BaseModel):
    """A JSON object of a request. A field that it does not know is ignored, and named in a header."""

    model_config = ConfigDict(extra="allow")

    ignored_params: ClassVar[tuple[str, ...]] = ()
    """Unsupported parameters that are accepted with any value, because they cannot change the answer."""
    noop_values: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Unsupported parameters that would change the answer, each with any values that turn it off."""

    @classmethod
    def from_json_value(cls, value: Any) -> Self:
        """Validates a parsed request within the limit on text, or raises `InvalidRequest`."""
        try:
            return cls.model_validate(value, context=_TextBudget())
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise from_pydantic_error(first["loc"], first["msg"]) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_params(cls, value: Any) -> Any:
        """Refuses an object with too many fields, and frees the ignored ones, which may be of any size."""
        if not isinstance(value, dict):
            return value
        if len(value) > MAX_OBJECT_FIELDS:
            raise ValueError(f"it has more than the limit of {MAX_OBJECT_FIELDS} fields")
        return {name: member for name, member in value.items() if name not in cls.ignored_params}

    def refuse_unsupported(self, path: str = "") -> None:
        """Raises `InvalidRequest` for the first unsupported parameter of this object or a nested one.

        `path` is this object's place in the request with a trailing dot, such as `messages[0].`.
        """
        extra = self.model_extra or {}
        for name, value in extra.items():
            noop_values = self.noop_values.get(name)
            if value is None or value in (noop_values or ()):
                continue
            if noop_values is None:
                ignore_or_refuse(path + name[:100])
                continue
            problem = "this parameter is not supported"
            if noop_values:
                problem += f" with a value other than {json.dumps(noop_values[0])}"
            raise invalid(path + name, problem)
        # They may be of any size, and the body is kept until the response ends.
        extra.clear()

        for name, value in vars(self).items():
            if isinstance(value, OpenAIBaseModel):
                value.refuse_unsupported(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], OpenAIBaseModel):
                for index, element in enumerate(value):
                    element.refuse_unsupported(f"{path}{name}[{index}].")
