"""Request bodies whose every parameter is either honoured or refused by name."""

import json
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from triptych.core.errors import invalid

Item = TypeVar("Item")


def _encodable(text: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise ValueError("it has half of a surrogate pair, which is not text") from None
    return text


Text = Annotated[str, AfterValidator(_encodable)]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Items = Annotated[list[Item], Field(fail_fast=True)]
JsonObject = dict[str, Any]


def as_json(value: Any) -> str:
    """For the fields that carry JSON as text, which keeps the order of a schema's properties."""
    return "" if value is None else json.dumps(value, separators=(",", ":"))


class Parameters(BaseModel):
    model_config = ConfigDict(extra="allow")

    without_effect: ClassVar[tuple[str, ...]] = ()
    """Unsupported parameters that could not change the answer."""
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Unsupported parameters that clients send anyway, and the values that ask for nothing."""

    def refuse_unsupported(self, path: str = "") -> None:
        """Here, and in the parameters within."""
        for name, value in (self.model_extra or {}).items():
            if (
                value is not None
                and name not in self.without_effect
                and value not in self.neutral.get(name, ())
            ):
                raise invalid(path + name[:100], "this parameter is not supported" + self._other_than(name))
        for name, value in vars(self).items():
            if isinstance(value, Parameters):
                value.refuse_unsupported(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Parameters):
                for index, item in enumerate(value):
                    item.refuse_unsupported(f"{path}{name}[{index}].")

    def _other_than(self, name: str) -> str:
        return f" with a value other than {json.dumps(self.neutral[name][0])}" if name in self.neutral else ""
