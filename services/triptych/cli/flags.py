"""Builds click options from the declared settings, and turns settings back into a subprocess's flags."""

import json
import os
from collections.abc import Mapping
from typing import Any

import click

from triptych.cli.vllm_flags import VLLM_FLAGS, ignore_or_reject
from triptych.core.errors import StartupError
from triptych.core.settings import DECLARATIONS, SECRETS, Settings, flag
from triptych.core.sizes import format_size, parse_size

DEFAULTS = Settings()
ENV_PREFIX = "TRIPTYCH_"

_SHORT_FLAGS = {"tensor_parallel_size": "-tp", "quantization": "-q"}
_ON_EVERY_COMMAND = ("media_io_kwargs", "reasoning_parser", "rope_scaling", "speculative_config")
"""The settings whose flags are in every service's public surface, though not all of them use one."""
# A deployment that vLLM's variable protected must not come up without a key.
_API_KEY_ENV_VARS = (f"{ENV_PREFIX}API_KEY", "VLLM_API_KEY")
_COMMON_SETTINGS = (
    *("host", "port", "api_key", "served_model_name", "revision"),
    *("max_model_len", "kv_cache_memory_bytes", "quantization", "device", "threads"),
)
_HEADINGS = {group: str(group.__doc__).removesuffix(".") for group in Settings.__bases__}
HELP_HEADINGS = ("Common options", *_HEADINGS.values())


def help_heading(name: str) -> str:
    """Returns the heading of an option in `--help`. One that is not a setting counts as common."""
    for group, heading in _HEADINGS.items():
        if name in group.__annotations__ and name not in _COMMON_SETTINGS:
            return heading
    return HELP_HEADINGS[0]


def is_multi_valued(name: str) -> bool:
    """Returns whether a setting takes any number of values, as `served_model_name` does."""
    return isinstance(getattr(DEFAULTS, name), tuple)


def as_text(value: Any) -> str:
    """Formats a setting's value as the text that its parser reads."""
    return json.dumps(value) if isinstance(value, Mapping | list | bool) else str(value)


def options_for(command: str) -> list[click.Parameter]:
    """Builds a command's options: one for each of its settings, and a hidden one for each of `VLLM_FLAGS`.

    An option that is not given has the value None or (), not the setting's default; see `drop_unset`.
    """
    names = [name for name, declaration in DECLARATIONS.items() if command in declaration.commands]
    unused = [name for name in _ON_EVERY_COMMAND if name not in names]
    return [*map(_setting_option, names), *map(_vllm_option, VLLM_FLAGS), *map(_unused_option, unused)]


def drop_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns only the option values that a flag or an environment variable gave."""
    return {name: value for name, value in values.items() if value is not None and value != ()}


def check_api_key_env_vars(settings: Settings) -> None:
    """Raises `StartupError` if a blank variable, which click takes as unset, leaves a server with no key."""
    for name in _API_KEY_ENV_VARS:
        if name in os.environ and not settings.api_key:
            raise StartupError(f"{name} is set but blank; give a key, or unset it to serve everyone")


def _setting_option(name: str) -> click.Option:
    """Builds the option for one field of `Settings`."""
    declaration = DECLARATIONS[name]
    default = getattr(DEFAULTS, name)

    help = declaration.help
    if default:
        default_text = format_size(default) if declaration.parse is parse_size else as_text(default)
        help += f"  [default: {default_text}]"

    env_vars = list(_API_KEY_ENV_VARS) if name == "api_key" else [_env_var(name)]

    if isinstance(default, bool):
        return click.Option([_boolean_flags(name)], default=None, envvar=env_vars, help=help)
    spellings = [flag(name)]
    if name in _SHORT_FLAGS:
        spellings.append(_SHORT_FLAGS[name])
    return click.Option(
        spellings,
        type=declaration.parse,
        metavar=declaration.metavar,
        multiple=is_multi_valued(name),
        default=None,
        envvar=env_vars,
        help=help,
    )


def _vllm_option(name: str) -> click.Option:
    """Builds the hidden option that ignores or rejects one of `VLLM_FLAGS`."""

    def callback(_context: click.Context, _parameter: click.Parameter, value: Any) -> None:
        if value is not None:
            ignore_or_reject(name, as_text(value))

    vllm_flag = VLLM_FLAGS[name]
    spellings = [_boolean_flags(name) if vllm_flag.is_boolean else flag(name)]
    if vllm_flag.short_flag:
        spellings.append(vllm_flag.short_flag)
    return click.Option(spellings, default=None, hidden=True, expose_value=False, callback=callback)


def _unused_option(name: str) -> click.Option:
    """Builds the hidden option that ignores a setting of another service."""

    def callback(_context: click.Context, _parameter: click.Parameter, value: Any) -> None:
        if value is not None:
            click.echo(f"note: {flag(name)} is ignored: it concerns another service", err=True)

    return click.Option([flag(name)], hidden=True, expose_value=False, callback=callback)


def _boolean_flags(name: str) -> str:
    """Returns click's declaration of a boolean option, `--name/--no-name`."""
    return f"{flag(name)}/{flag('no_' + name)}"


def _env_var(name: str) -> str:
    return ENV_PREFIX + name.upper()


def to_arguments(settings: Settings, command: str) -> list[str]:
    """Returns the flags that pass `settings` to `command`, leaving out defaults and secrets."""
    arguments = []
    for name, value in _non_default_values(settings, command).items():
        if name in SECRETS:
            continue
        if isinstance(value, bool):
            arguments.append(flag(name if value else f"no_{name}"))
        elif is_multi_valued(name):
            arguments += [f"{flag(name)}={as_text(element)}" for element in value]
        else:
            arguments.append(f"{flag(name)}={as_text(value)}")
    return arguments


def to_env_vars(settings: Settings, command: str) -> dict[str, str]:
    """Returns the environment variables that pass the secrets in `settings` to `command`."""
    env_vars = {}
    for name, value in _non_default_values(settings, command).items():
        if name in SECRETS:
            env_vars[_env_var(name)] = " ".join(value) if is_multi_valued(name) else value
    return env_vars


def _non_default_values(settings: Settings, command: str) -> dict[str, Any]:
    """Returns the settings that `command` accepts and that differ from their defaults, by name."""
    values = {}
    for name, declaration in DECLARATIONS.items():
        value = getattr(settings, name)
        if command in declaration.commands and value != getattr(DEFAULTS, name):
            values[name] = value
    return values
