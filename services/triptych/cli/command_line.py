"""Splits a command line into flags and their values, and keeps secrets out of its usage errors."""

import difflib
import json
import re
from dataclasses import dataclass, field
from typing import Any

import click

from triptych.cli.flags import HELP_HEADINGS, help_heading, is_multi_valued
from triptych.core.errors import StartupError
from triptych.core.redaction import REDACTED, redact
from triptych.core.settings import DECLARATIONS, flag

API_KEY_FLAG = flag("api_key")

_DOTTED_FLAG = re.compile(r"(?P<flag>--[\w-]+)\.(?P<keys>[\w.]+)")
_SECRET_FLAG = re.compile(r"-*(api-?keys?|hf-?token)", re.IGNORECASE)
_ARGUMENTS = "triptych.arguments"
"""The key of `click.Context.meta` under which the split command line is kept."""


@dataclass
class FlagArguments:
    """One flag of a command line, and the words up to the next flag."""

    name: str
    """The flag with hyphens. It is "" for the words before the first flag, and "--" for those after `--`."""
    keys: list[str] = field(default_factory=list)
    """The keys of a dotted flag: `--flag.a.b` has ["a", "b"]."""
    value: str | None = None
    """The flag's first value. A boolean flag has none."""
    has_equals_sign: bool = False
    """Whether the value was given as `--flag=value`."""
    following: list[str] = field(default_factory=list)
    """The words after the value: positional arguments, unless `takes_following`."""

    @property
    def takes_following(self) -> bool:
        """Whether the following words are further values of the flag, as in vLLM's `--flag a b c`."""
        setting = self.name.removeprefix("--").replace("-", "_")
        is_plain = not (self.has_equals_sign or self.keys)
        return is_plain and setting in DECLARATIONS and is_multi_valued(setting)


def parsed_arguments() -> list[FlagArguments]:
    """Returns the command line of the `SettingsCommand` that is running."""
    arguments: list[FlagArguments] = click.get_current_context().meta[_ARGUMENTS]
    return arguments


class SettingsCommand(click.Command):
    """A click command that groups its flags, and reads vLLM's `--flag a b c` and `--flag.key value`."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {heading: [] for heading in HELP_HEADINGS}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (row := param.get_help_record(ctx)):
                groups[help_heading(str(param.name))].append(row)
        for heading, rows in groups.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        arguments = _split(ctx, args)
        ctx.meta[_ARGUMENTS] = arguments
        try:
            return super().parse_args(ctx, _to_click_form(arguments))
        except StartupError as error:
            raise click.UsageError(str(error), ctx) from None
        except click.MissingParameter as error:
            raise click.MissingParameter(where_the_model_goes(arguments), ctx, error.param) from None


def where_the_model_goes(arguments: list[FlagArguments]) -> str:
    """Returns advice for a command line that has no model, if a flag may have taken it. Otherwise, ""."""
    for each in arguments:
        if each.takes_following and each.following:
            return f"{each.name} takes all the words up to the next flag, so put the model before it."
    return ""


class RedactingGroup(click.Group):
    """A group of commands whose errors quote no word that may be a secret."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0].startswith("-"):
            _split(ctx, args[:1])
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # An unknown command is quoted, and it may be a whole command line that was passed as one word.
        if len(args[0].split()) > 1:
            ctx.fail("The command has spaces in it; give each word as an argument of its own.")
        name, command, command_args = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            command_ctx = click.Context(command, parent=ctx, info_name=name)
            ctx.meta[_ARGUMENTS] = _split(command_ctx, command_args)
        return name, command, command_args

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            message = _redact_error(error.format_message(), ctx.meta.get(_ARGUMENTS, []))
            if message == error.format_message():
                raise
            if isinstance(error, click.UsageError):
                raise click.UsageError(message, error.ctx) from None
            raise click.ClickException(message) from None


def _redact_error(message: str, arguments: list[FlagArguments]) -> str:
    """Removes credentials from an error, and the words after a key, which may be further keys."""
    for each in arguments:
        if each.name == API_KEY_FLAG:
            for word in each.following:
                # click quotes a bad value, and lists extra arguments between parentheses.
                quoted = rf"(?<=['\"( ]){re.escape(word)}(?=['\")]| [^()]*\)$)"
                message = re.sub(quoted, REDACTED, message.replace(repr(word), REDACTED))
    return redact(message)


def _split(ctx: click.Context, args: list[str]) -> list[FlagArguments]:
    """Splits the arguments of `ctx.command` at its flags. Fails for an unknown flag or a missing value."""
    takes_value = {
        spelling: not option.is_flag
        for option in ctx.command.get_params(ctx)
        if isinstance(option, click.Option)
        for spelling in (*option.opts, *option.secondary_opts)
    }
    arguments = [FlagArguments("")]
    remaining = iter(args)
    for arg in remaining:
        if arg == "--":
            arguments.append(FlagArguments("--", following=list(remaining)))
        elif arg == "-" or not arg.startswith("-"):
            arguments[-1].following.append(arg)
        else:
            current = _read_flag(arg, takes_value)
            if current.name not in takes_value:
                raise _unknown_flag(ctx, current.name, arguments[-1], list(takes_value))
            if takes_value[current.name] and current.value is None:
                current.value = next(remaining, None)
                # An unset shell variable leaves no word, so the next flag would become the value.
                if current.value is None or _read_flag(current.value, {}).name in takes_value:
                    ctx.fail(f"Option '{current.name}' requires an argument. Is a shell variable unset?")
            arguments.append(current)
    return arguments


def _read_flag(arg: str, takes_value: dict[str, bool]) -> FlagArguments:
    """Reads one word of the form `--flag`, `--flag=value`, `--flag.key`, `--flag.key=value` or `-qvalue`."""
    name, equals_sign, value = arg.partition("=")
    if name not in takes_value and takes_value.get(arg[:2]):
        return FlagArguments(arg[:2], value=arg[2:])
    keys: list[str] = []
    if dotted := _DOTTED_FLAG.fullmatch(name):
        name = dotted["flag"]
        keys = dotted["keys"].split(".")
    return FlagArguments(
        name.replace("_", "-") if name.startswith("-") else name,
        keys=keys,
        value=value if equals_sign else None,
        has_equals_sign=bool(equals_sign),
    )


def _unknown_flag(ctx: click.Context, name: str, previous: FlagArguments, known: list[str]) -> Exception:
    """Returns the error for an unknown flag. It quotes nothing that may be a key or be joined to one."""
    if secret_flag := _SECRET_FLAG.match(name):
        shown = secret_flag[0]
    else:
        shown = re.split(r"[^\w-]", name)[0]
        if previous.name == API_KEY_FLAG and not difflib.get_close_matches(shown, known, cutoff=0.8):
            advice = f"If it is a key, write {API_KEY_FLAG}=KEY."
            return click.UsageError(f"No such option as the one after {API_KEY_FLAG}. {advice}", ctx)
    if shown in known:
        return click.UsageError(f"{shown} is joined to its value; write {shown}=VALUE, or two words.", ctx)
    return click.NoSuchOption(shown, possibilities=known, ctx=ctx)


def _to_click_form(arguments: list[FlagArguments]) -> list[str]:
    """Spells a command line as click reads it, which has neither dotted flags nor `nargs="+"`.

    `--flag a b` becomes `--flag=a --flag=b`, and `--flag.a 1 --flag.b.c 2` becomes one JSON object.
    """
    flags = []
    positionals = []
    objects: dict[str, dict[str, Any]] = {}
    for each in arguments:
        if each.keys:
            _set_nested(objects.setdefault(each.name, {}), each.keys, _json_or_text(each.value or ""))
        elif each.value is not None:
            flags += [f"{each.name}={each.value}"] if each.has_equals_sign else [each.name, each.value]
        elif each.name not in ("", "--"):
            flags.append(each.name)

        if each.takes_following:
            flags += [f"{each.name}={value}" for value in each.following]
        else:
            positionals += each.following
    flags += [f"{name}={json.dumps(root)}" for name, root in objects.items()]
    return [*flags, "--", *positionals]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _set_nested(root: dict[str, Any], keys: list[str], value: Any) -> None:
    """Sets `root[keys[0]][keys[1]]...` to `value`, creating the dicts on the way."""
    parent = root
    for key in keys[:-1]:
        if not isinstance(parent.get(key), dict):
            parent[key] = {}
        parent = parent[key]
    parent[keys[-1]] = value
