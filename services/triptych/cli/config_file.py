"""`--config`: a YAML file of settings for the server, and for each of its models."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from triptych.cli.flags import as_text, note_foreign, takes_many
from triptych.cli.vllm_flags import VLLM_FLAGS
from triptych.core.errors import StartupError
from triptych.core.settings import DECLARATIONS, SERVE

Values = dict[str, Any]


def read_config(path: Path) -> tuple[Values, list[Values]]:
    """The settings for all models, and those of each model that the file lists."""
    try:
        document = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    top = _mapping({} if document is None else document, str(path))
    entries = top.pop("models", None) or []
    if not isinstance(entries, list):
        raise StartupError(f"{path}: models must be a list")
    # vLLM's files name their one model at the top.
    if "model" in top:
        entries = [top.pop("model"), *entries]
    models = []
    for index, entry in enumerate(entries):
        where = f"{path}: models[{index}]"
        values = _mapping({"model": entry} if isinstance(entry, str) else entry, where)
        if not isinstance(name := values.pop("model", None), str):
            raise StartupError(f"{where} needs `model: NAME`")
        models.append({"model": name.strip()} | _parse(values, where, one_model=True))
    return _parse(top, str(path), one_model=False), models


def _mapping(value: Any, where: str) -> Values:
    if not isinstance(value, Mapping):
        raise StartupError(f"{where} must be a mapping of settings")
    return {str(key).strip().replace("-", "_"): item for key, item in value.items()}


def _parse(values: Values, where: str, one_model: bool) -> Values:
    known = [name for name, declared in DECLARATIONS.items() if SERVE in declared.commands]
    parsed = {}
    for name, value in values.items():
        key = name.replace("_", "-")
        if name in VLLM_FLAGS:
            if value is not None:
                note_foreign(name, value)
            continue
        if name not in known:
            hint = "".join(
                f"; did you mean {near.replace('_', '-')}?"
                for near in difflib.get_close_matches(name, [*known, *VLLM_FLAGS], 1)
            )
            raise StartupError(f"{where}: {key} is not a setting{hint}")
        if one_model and not DECLARATIONS[name].per_model:
            raise StartupError(f"{where}: {key} is for the whole server, so it belongs at the top")
        if value is None:
            continue
        try:
            parse = DECLARATIONS[name].parse
            if takes_many(name):
                parsed[name] = tuple(
                    parse(as_text(each)) for each in (value if isinstance(value, list) else [value])
                )
            else:
                parsed[name] = parse(as_text(value))
        except (ValueError, TypeError) as error:
            raise StartupError(f"{where}: {key}: {error}") from None
    return parsed
