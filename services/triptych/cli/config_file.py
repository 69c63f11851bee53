"""Reads `--config`, a YAML file with settings for the whole server and for each of its models."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triptych.cli.config_yaml import load_yaml, quotable_key
from triptych.cli.flags import as_text, is_multi_valued
from triptych.cli.vllm_flags import VLLM_FLAGS, ignore_or_reject
from triptych.core.errors import StartupError
from triptych.core.settings import DECLARATIONS, SERVE

SettingValues = dict[str, Any]
"""Values for some of the fields of `Settings`, by field name."""

_SERVE_SETTINGS = [name for name, declaration in DECLARATIONS.items() if SERVE in declaration.commands]


def read_config(path: Path) -> tuple[SettingValues, list[SettingValues]]:
    """Returns the file's top-level settings, and the settings of each model that it lists.

    Raises `StartupError`, naming the place in the file, for an unknown key or a bad value.
    """
    try:
        document = load_yaml(path.read_bytes())
    except (OSError, StartupError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    top_level = {} if document is None else _normalize_keys(document, location=str(path))

    entries = top_level.pop("models", None) or []
    if not isinstance(entries, list):
        raise StartupError(f"{path}: models must be a list")
    # vLLM's config files name their one model at the top level.
    if "model" in top_level:
        entries = [top_level.pop("model"), *entries]

    models = [_parse_model(entry, location=f"{path}: models[{index}]") for index, entry in enumerate(entries)]
    return _parse_settings(top_level, location=str(path), is_model_entry=False), models


def _normalize_keys(mapping: Any, location: str) -> SettingValues:
    """Spells a mapping's keys as field names, with underscores. `location` starts any error message."""
    if not isinstance(mapping, Mapping):
        raise StartupError(f"{location} must be a mapping of settings")
    return {str(key).strip().replace("-", "_"): value for key, value in mapping.items()}


def _parse_model(entry: Any, location: str) -> SettingValues:
    """Parses one entry of `models`: a model's name, or a mapping of `model` and per-model settings."""
    if isinstance(entry, str):
        entry = {"model": entry}
    values = _normalize_keys(entry, location)
    model = values.pop("model", None)
    if not isinstance(model, str):
        raise StartupError(f"{location} needs `model: NAME`")
    return {"model": model.strip()} | _parse_settings(values, location, is_model_entry=True)


def _parse_settings(values: SettingValues, location: str, *, is_model_entry: bool) -> SettingValues:
    """Validates each key, and parses its value with the setting's parser. Null values are left out."""
    parsed = {}
    for name, value in values.items():
        if name in VLLM_FLAGS:
            if value is not None:
                ignore_or_reject(name, as_text(value))
            continue

        key = name.replace("_", "-")
        if name not in _SERVE_SETTINGS:
            raise StartupError(f"{location}: {quotable_key(key)} is not a setting{_did_you_mean(name)}")
        if is_model_entry and not DECLARATIONS[name].per_model:
            raise StartupError(f"{location}: {key} is for the whole server, so it belongs at the top")
        if name == "api_key" and _is_blank(value):
            raise StartupError(
                f"{location}: {key} is blank; give a key, or remove the line to serve everyone"
            )
        if value is None:
            continue
        try:
            parsed[name] = _parse_value(name, value)
        except (ValueError, TypeError) as error:
            raise StartupError(f"{location}: {key}: {error}") from None
    return parsed


def _parse_value(name: str, value: Any) -> Any:
    """Parses one setting's YAML value. A multi-valued setting takes a list or a single value."""
    parse = DECLARATIONS[name].parse
    if not is_multi_valued(name):
        return parse(as_text(value))
    elements = value if isinstance(value, list) else [value]
    if name == "api_key" and not all(isinstance(element, str) for element in elements):
        raise ValueError("expected a key or a list of keys; quote a key that starts with [ or {")
    return tuple(parse(as_text(element)) for element in elements)


def _is_blank(value: Any) -> bool:
    """Returns whether a YAML value is null, empty, or a list with a null in it."""
    return not value or (isinstance(value, list) and None in value)


def _did_you_mean(name: str) -> str:
    """Returns the end of an error message that suggests the closest known key, or "" if none is close."""
    matches = difflib.get_close_matches(name, [*_SERVE_SETTINGS, *VLLM_FLAGS], n=1)
    if not matches:
        return ""
    return f"; did you mean {matches[0].replace('_', '-')}?"
