"""Settings as flags and variables, and back to flags for a child process."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from triptych.cli.vllm_flags import VLLM_FLAGS, review
from triptych.core.errors import StartupError
from triptych.core.settings import DECLARATIONS, SECRETS, Settings
from triptych.core.sizes import format_size, parse_size

DEFAULTS = Settings()
VARIABLE_PREFIX = "TRIPTYCH_"
_SHORT = {"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def takes_many(name: str) -> bool:
    return isinstance(getattr(DEFAULTS, name), tuple)


def as_text(value: Any) -> str:
    """A setting's value, as its parser reads it."""
    return json.dumps(value) if isinstance(value, Mapping | list | bool) else str(value)


def options_for(command: str) -> list[click.Parameter]:
    """Options that are None, or empty, unless given."""
    own = [_option(name) for name, declared in DECLARATIONS.items() if command in declared.commands]
    return [*own, *map(_foreign_option, VLLM_FLAGS)]


def note_foreign(name: str, value: Any) -> None:
    click.echo(f"note: {review(name, as_text(value))}", err=True)


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value != ()}


def to_arguments(settings: Settings, command: str) -> list[str]:
    arguments = []
    for name, values in _changed(settings, command).items():
        if isinstance(values[0], bool):
            arguments.append(flag(name if values[0] else f"no_{name}"))
        elif name not in SECRETS:
            arguments += [f"{flag(name)}={as_text(each)}" for each in values]
    return arguments


def to_variables(settings: Settings, command: str) -> dict[str, str]:
    """The settings that `to_arguments` leaves out."""
    changed = _changed(settings, command)
    return {VARIABLE_PREFIX + name.upper(): " ".join(changed[name]) for name in SECRETS if name in changed}


def _changed(settings: Settings, command: str) -> dict[str, list[Any]]:
    return {
        name: list(value) if takes_many(name) else [value]
        for name, declared in DECLARATIONS.items()
        if command in declared.commands and (value := getattr(settings, name)) != getattr(DEFAULTS, name)
    }


class SettingsCommand(click.Command):
    """As in vLLM, a flag that takes many values takes all the words up to the next flag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        greedy = {flag(name) for name in DECLARATIONS if takes_many(name)}
        spread: list[str] = []
        taking = None
        for word in _gather_dotted(args):
            if word.startswith("-"):
                taking = word if word.replace("_", "-") in greedy else None
            elif taking and spread[-1] != taking:
                spread.append(taking)
            spread.append(word)
        try:
            return super().parse_args(ctx, spread)
        except StartupError as error:
            raise click.UsageError(str(error), ctx) from None


def _gather_dotted(args: list[str]) -> list[str]:
    """Reads vLLM's `--flag.key value` as `--flag '{"key": value}'`."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    words = iter(args)
    for word in words:
        if not (dotted := re.fullmatch(r"(--[\w-]+)\.([\w.]+)(?:=(.*))?", word)):
            plain.append(word)
            continue
        inner, text = objects.setdefault(dotted[1].replace("_", "-"), {}), dotted[3] or next(words, "")
        *path, last = dotted[2].split(".")
        for key in path:
            inner[key] = inner[key] if isinstance(inner.get(key), dict) else {}
            inner = inner[key]
        try:
            inner[last] = json.loads(text)
        except ValueError:
            inner[last] = text
    return plain + [f"{name}={json.dumps(value)}" for name, value in objects.items()]


def _foreign_option(name: str) -> click.Option:
    foreign = VLLM_FLAGS[name]
    names = [
        f"{flag(name)}/{flag('no_' + name)}" if foreign.is_switch else flag(name),
        *filter(None, [foreign.short]),
    ]
    return click.Option(
        names,
        default=None,
        hidden=True,
        expose_value=False,
        callback=lambda _, __, value: None if value is None else note_foreign(name, value),
    )


def _option(name: str) -> click.Option:
    declared, default = DECLARATIONS[name], getattr(DEFAULTS, name)
    shown = format_size(default) if declared.parse is parse_size and default else as_text(default)
    common: dict[str, Any] = {
        "default": None,
        # A server that was guarded by vLLM's variable must not come up open.
        "envvar": [VARIABLE_PREFIX + name.upper(), *(["VLLM_API_KEY"] if name == "api_key" else [])],
        "help": declared.help + (f"  [default: {shown}]" if default else ""),
    }
    if isinstance(default, bool):
        return click.Option([f"{flag(name)}/{flag('no_' + name)}"], **common)
    parse: Callable[[str], Any] = declared.parse
    return click.Option(
        [flag(name), *_SHORT.get(name, ())],
        type=parse,
        metavar=declared.metavar,
        multiple=takes_many(name),
        **common,
    )
