"""Settings as flags and variables, and back to flags for a child process."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import click

from triptych.core.settings import DECLARATIONS, Settings
from triptych.core.sizes import format_size, parse_size

DEFAULTS = Settings()
VARIABLE_PREFIX = "TRIPTYCH_"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def takes_many(name: str) -> bool:
    return isinstance(getattr(DEFAULTS, name), tuple)


def as_text(value: Any) -> str:
    """A setting's value, as its parser reads it."""
    return json.dumps(value) if isinstance(value, Mapping | bool) else str(value)


def options_for(command: str) -> list[click.Parameter]:
    """Options that are None, or empty, unless given."""
    return [_option(name) for name, declared in DECLARATIONS.items() if command in declared.commands]


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value != ()}


def to_arguments(settings: Settings, command: str) -> list[str]:
    arguments = []
    for name, declared in DECLARATIONS.items():
        value = getattr(settings, name)
        if command in declared.commands and value != getattr(DEFAULTS, name):
            if isinstance(value, bool):
                arguments.append(flag(name if value else f"no_{name}"))
            else:
                arguments += [
                    f"{flag(name)}={as_text(each)}" for each in (value if takes_many(name) else [value])
                ]
    return arguments


class SettingsCommand(click.Command):
    """As in vLLM, a flag that takes many values takes all the words up to the next flag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        greedy = {flag(name) for name in DECLARATIONS if takes_many(name)}
        spread: list[str] = []
        taking = None
        for word in args:
            if word.startswith("-"):
                taking = word if word.replace("_", "-") in greedy else None
            elif taking and spread[-1] != taking:
                spread.append(taking)
            spread.append(word)
        return super().parse_args(ctx, spread)


def _option(name: str) -> click.Option:
    declared, default = DECLARATIONS[name], getattr(DEFAULTS, name)
    shown = format_size(default) if declared.parse is parse_size else as_text(default)
    common: dict[str, Any] = {
        "default": None,
        "envvar": VARIABLE_PREFIX + name.upper(),
        "help": declared.help + (f"  [default: {shown}]" if default else ""),
    }
    if isinstance(default, bool):
        return click.Option([f"{flag(name)}/{flag('no_' + name)}"], **common)
    parse: Callable[[str], Any] = declared.parse
    return click.Option(
        [flag(name)], type=parse, metavar=declared.metavar, multiple=takes_many(name), **common
    )
