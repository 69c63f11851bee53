"""`--config`: a YAML file of settings for the server, and for each of its models."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from triptych.cli.flags import as_text, note_foreign, takes_many
from triptych.cli.vllm_flags import VLLM_FLAGS
from triptych.core.errors import StartupError
from triptych.core.settings import DECLARATIONS, SERVE

Values = dict[str, Any]
_NO_BREAK_SPACE = "\u00a0".encode()
_LAYOUT = re.compile(rb"^(?:[ -]|\xc2\xa0)*(?:[\w-]+:(?: |\xc2\xa0)+)?", re.MULTILINE)
"""What comes before a line's value. In a file pasted from a web page, it may have no-break spaces."""


def read_config(path: Path) -> tuple[Values, list[Values]]:
    """The settings for all models, and those of each model that the file lists."""
    try:
        document = _load(path.read_bytes())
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


def _load(text: bytes) -> Any:
    loader = yaml.SafeLoader(_LAYOUT.sub(lambda found: found[0].replace(_NO_BREAK_SPACE, b" "), text))
    if (root := loader.get_single_node()) is None:
        return None
    _keep_as_typed(root, is_top=True)
    return loader.construct_document(root)


def _keep_as_typed(settings: yaml.Node, *, is_top: bool) -> None:
    """A setting is parsed from its text, as a flag is. YAML itself would read the key 0123 as 83."""
    seen = set()
    for key, value in settings.value if isinstance(settings, yaml.MappingNode) else ():
        if (name := str(key.value).strip().replace("_", "-")) in seen:
            raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {name} is given twice")
        seen.add(name)
        for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            if isinstance(item, yaml.ScalarNode) and not item.tag.endswith(":null"):
                item.tag = yaml.SafeLoader.DEFAULT_SCALAR_TAG
            elif is_top and name == "models":
                _keep_as_typed(item, is_top=False)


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
        if name == "api_key" and (not value or (isinstance(value, list) and None in value)):
            raise StartupError(f"{where}: {key} is blank; give a key, or remove the line to serve everyone")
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
