"""Applies defaults and overrides to config.json, and traces tensor dimensions back to its fields."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

_NULLABLE_FIELDS = ("head_dim", "max_window_layers", "num_key_value_heads", "q_lora_rank", "sliding_window")
"""The integer fields that a config may set to null or 0."""


def _traced(operator: Callable[[int, Any], Any]) -> Any:
    """Wraps an operator of `int` so that its result is a `ConfigInt` with the sources of both operands."""

    def apply(left: "ConfigInt", right: Any) -> Any:
        result = operator(left, right)
        if result is NotImplemented:
            return result
        return ConfigInt(result, *left.sources, *sources_of(right))

    return apply


class ConfigInt(int):
    """An integer that records which config fields it was computed from, so a shape error can name them."""

    sources: tuple[str, ...]
    """The fields and their values, such as "text_config.hidden_size = 576"."""

    def __new__(cls, value: int, *sources: str) -> "ConfigInt":
        number = super().__new__(cls, value)
        number.sources = tuple(dict.fromkeys(sources))
        return number

    __add__ = _traced(int.__add__)
    __radd__ = _traced(int.__radd__)
    __mul__ = _traced(int.__mul__)
    __rmul__ = _traced(int.__rmul__)
    __floordiv__ = _traced(int.__floordiv__)
    __pow__ = _traced(int.__pow__)


def sources_of(number: Any) -> tuple[str, ...]:
    """Returns the config fields that a number was computed from. A plain number has none."""
    return number.sources if isinstance(number, ConfigInt) else ()


class ConfigSection(Mapping[str, Any]):
    """A config completed with defaults, whose integers are read as `ConfigInt`s.

    Reading a field whose default is an integer raises TypeError if it holds anything else, or a value that is
    too small. A field that is never read is never checked: published configs fill those with null or 0.
    """

    def __init__(self, config: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str) -> None:
        """`prefix` precedes field names in messages, as in "text_config."."""
        self._config = config
        self._defaults = defaults
        self._prefix = prefix
        self._fields = {**defaults, **config}

    def __getitem__(self, name: str) -> Any:
        value = self._fields[name]
        _check_int_field(name, value, default=self._defaults.get(name), prefix=self._prefix)
        if type(value) is not int:
            return value
        suffix = "" if name in self._config else ", by default"
        return ConfigInt(value, f"{self._prefix}{name} = {value}{suffix}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _check_int_field(name: str, value: Any, *, default: Any, prefix: str) -> None:
    """Raises TypeError if a field whose default is an integer holds another type, or is too small."""
    if type(default) is not int:
        return
    if name in _NULLABLE_FIELDS and not value:
        return
    minimum = min(default, 1)
    if type(value) is not int or value < minimum:
        raise TypeError(f"{prefix}{name} must be a whole number from {minimum} up, not {value!r}")


def apply_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `config` with `overrides` applied. Nested `*_config` objects are merged, not replaced."""
    result = dict(config)
    for name, value in overrides.items():
        is_sub_config = name.endswith("_config") and isinstance(result.get(name), dict)
        if is_sub_config and isinstance(value, dict):
            result[name] = apply_overrides(result[name], value)
        else:
            result[name] = value
    return result
