"""A config's numbers, which remember their fields, so that a wrong shape can be blamed on one."""

from collections.abc import Callable, Mapping
from typing import Any

_OPTIONAL = ("head_dim", "num_key_value_heads", "q_lora_rank", "sliding_window")


def _keeping_fields(operation: Callable[[int, Any], Any]) -> Any:
    def apply(size: "Size", other: Any) -> Any:
        result = operation(size, other)
        return result if result is NotImplemented else Size(result, *size.fields, *fields_of(other))

    return apply


class Size(int):
    fields: tuple[str, ...]

    def __new__(cls, value: int, *fields: str) -> "Size":
        size = super().__new__(cls, value)
        size.fields = tuple(dict.fromkeys(fields))
        return size

    __add__, __radd__ = _keeping_fields(int.__add__), _keeping_fields(int.__radd__)
    __mul__, __rmul__ = _keeping_fields(int.__mul__), _keeping_fields(int.__rmul__)
    __floordiv__, __pow__ = _keeping_fields(int.__floordiv__), _keeping_fields(int.__pow__)


def fields_of(number: Any) -> tuple[str, ...]:
    return number.fields if isinstance(number, Size) else ()


def with_sizes(given: Mapping[str, Any], defaults: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Raises TypeError where a field that is a number by default is something else."""
    values = {**defaults, **given}
    for name, value in values.items():
        if type(value) is int:
            values[name] = Size(value, f"{path}{name} = {value}" + ("" if name in given else ", by default"))
        if type(default := defaults.get(name)) is int and not (name in _OPTIONAL and not value):
            least = min(default, 1)
            if type(value) is not int or value < least:
                raise TypeError(f"{path}{name} must be a whole number from {least} up, not {value!r}")
    return values


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(config)
    for name, value in overrides.items():
        nests = isinstance(value, dict) and isinstance(merged.get(name), dict) and name.endswith("_config")
        merged[name] = overridden(merged[name], value) if nests else value
    return merged
