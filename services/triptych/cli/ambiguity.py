"""Refuses a command line on which a model could be taken for a flag's value, or a key for a model.

`--flag a b` gives a flag two values, as in vLLM, but here `b` could also be another model. A word that may be
a key is never quoted, and never sent to the hub.
"""

import os
import re
from pathlib import Path

import click

from triptych.checkpoints.hub import is_cached, is_on_hub
from triptych.cli.command_line import API_KEY_FLAG, FlagArguments
from triptych.core.errors import StartupError
from triptych.core.settings import Settings, flag

_OWNER_AND_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BASE64 = re.compile(r"[A-Za-z0-9+/]+={0,2}")
_MIN_RANDOM_KEY_LENGTH = 20
_WORD_LIKE = re.compile(r"[a-z]{4,}|[A-Z]{5,}")
"""Such runs make up about a tenth of random base64, and most of a name."""


def check_keys(arguments: list[FlagArguments], settings: Settings, *, takes_models: bool) -> None:
    """Raises `StartupError` if a value of `--api-key` may be a model, or a model may be a key."""
    for each in arguments:
        if each.name != API_KEY_FLAG:
            continue
        if not each.takes_following:
            if takes_models and not all(_may_be_model(word, settings) for word in each.following):
                raise _ambiguous(each.name, f"the word after {each.name}=KEY", "key")
            continue
        # In `--api-key $UNSET MODEL`, the model is the first value.
        if takes_models and _is_probably_model(each.value or "", settings):
            raise _ambiguous(each.name, f"the value of {each.name} (is a shell variable unset?)", "key")
        is_suspect = _may_be_model if takes_models else _is_probably_model
        for position, word in enumerate(each.following, start=2):
            if is_suspect(word, settings):
                raise _ambiguous(each.name, f"value {position} of {each.name}", "key")


def check_other_values(arguments: list[FlagArguments], settings: Settings, models: list[str]) -> None:
    """Raises `StartupError` if a flag's second or later value is a model that exists, and not in `models`.

    Many aliases have the form of a hub name, so the form alone is no reason to refuse one.
    """
    served = {Path(model).name.lower() for model in models}
    for each in arguments:
        if each.name == API_KEY_FLAG or not each.takes_following:
            continue
        is_alias = each.name == flag("served_model_name")
        for position, word in enumerate(each.following, start=2):
            if is_alias and Path(word).name.lower() in served:
                continue
            has_hub_form = is_alias and bool(_OWNER_AND_NAME.fullmatch(word))
            if _is_local_model(word, settings) or (has_hub_form and is_on_hub(word)):
                raise _ambiguous(each.name, f"value {position} of {each.name}", "name")
            if is_alias and "/" in word:
                click.echo(f"note: {word} is taken as an alias; a model goes before {each.name}", err=True)


def _ambiguous(flag_name: str, subject: str, noun: str) -> StartupError:
    spelling = f"{flag_name}={noun.upper()}"
    return StartupError(
        f"{subject} could be a model or a {noun}; put the models first, and write {spelling} for each {noun}"
    )


def _exists(path: str) -> bool:
    # pathlib would raise an error that quotes a long key, or one that starts with a tilde.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _is_local_model(word: str, settings: Settings) -> bool:
    """Returns whether a word names a checkpoint folder, or a model in the hub cache."""
    return _exists(f"{word}/config.json") or is_cached(word, settings.download_dir)


def _is_probably_model(word: str, settings: Settings) -> bool:
    """Returns whether a word is a local model, or has the form of a hub name or a path and is not base64."""
    has_model_form = _OWNER_AND_NAME.fullmatch(word) or word.startswith(("/", "./", "../", "~/"))
    return bool(has_model_form and not _BASE64.fullmatch(word)) or _is_local_model(word, settings)


def _may_be_model(word: str, settings: Settings) -> bool:
    """Returns whether a word is a folder or a local model, or has a slash and is not plainly a key."""
    if _exists(f"{word}/") or _is_probably_model(word, settings):
        return True
    return "/" in word and not _is_plainly_key(word)


def _is_plainly_key(word: str) -> bool:
    """Returns whether a word with a slash looks like random base64, and not like a hub name or a path."""
    if "+" in word or word.endswith("="):
        return True
    if not _BASE64.fullmatch(word) or len(word) < _MIN_RANDOM_KEY_LENGTH or len(word) % 4:
        return False
    return len("".join(_WORD_LIKE.findall(word))) < len(word) / 2
