"""A checkpoint folder: its configs, its identity and the list of its tensors. Reads no weights."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from triptych.checkpoints.config import overridden, with_sizes
from triptych.core.errors import StartupError

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "tekken.json")
_SAMPLE_BYTES = 256


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    """As the file spells it."""
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class Checkpoint:
    def __init__(self, folder: Path, hub_name: str | None = None) -> None:
        self.folder, self.hub_name = folder, hub_name
        self.read_absent: Callable[[str], dict[str, StoredTensor]] | None = None
        """Gives the header of a file that has not been downloaded."""
        self.processor_overrides: Mapping[str, Any] = {}
        """The server's own, from which memory is planned."""
        self._renames: Sequence[tuple[str, str]] = ()
        self._overrides: Mapping[str, Any] = {}
        if not (folder / "config.json").is_file():
            raise StartupError(f"{folder} has no config.json, so it is not a checkpoint")
        self.config = self.read_json("config.json")

    def override(self, overrides: Mapping[str, Any]) -> None:
        self.config, self._overrides = overridden(self.config, overrides), overrides

    def rename(self, renames: Sequence[tuple[str, str]]) -> None:
        """Patterns and their replacements, for a family whose tensors have had several names."""
        self._renames = renames

    def config_section(self, name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """A nested config or, without a name, the whole."""
        return with_sizes(dict(self.config[name]) if name else self.config, defaults, name and f"{name}.")

    @property
    def quantization_config(self) -> dict[str, Any]:
        given = self.config.get("quantization_config")
        return given if isinstance(given, dict) else {}

    @property
    def image_processor_config(self) -> dict[str, Any]:
        return self.read_json("processor_config.json").get("image_processor") or self.read_json(
            "preprocessor_config.json"
        )

    def require_tokenizer(self) -> None:
        if not any((self.folder / name).exists() for name in _TOKENIZER_FILES):
            raise StartupError(f"{self.folder} has no tokenizer.json")

    def read_json(self, name: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        path = self.folder / name
        try:
            value = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None
        if not isinstance(value, dict):
            raise StartupError(f"{path} must hold a JSON object")
        return value

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        # Older checkpoints keep these fields in the model's config.
        fallback = (self.config.get("text_config") or self.config.get("language_config") or {}) | self.config
        config = self.read_json("generation_config.json") or fallback
        return {name: value for name, value in config.items() if value is not None}

    @property
    def weight_files(self) -> list[str]:
        # Never every safetensors file of the folder: weights in another layout may lie beside these.
        if (self.folder / SINGLE_FILE).exists():
            return [SINGLE_FILE]
        if not isinstance(files := self.read_json(INDEX_FILE).get("weight_map", {}), dict):
            raise StartupError(f"{self.folder / INDEX_FILE} must have an object as its weight_map")
        return sorted(set(map(str, files.values()))) or [SINGLE_FILE]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        found: dict[str, StoredTensor] = {}
        problems = []
        for name in self.weight_files:
            path = self.folder / name
            try:
                found |= (
                    self.read_absent(name) if self.read_absent and not path.exists() else _read_header(path)
                )
            except StartupError as error:
                problems.append(str(error))
        if problems:
            raise StartupError("\n".join(problems))
        for pattern, replacement in self._renames:
            found = {re.sub(pattern, replacement, name): tensor for name, tensor in found.items()}
        return found

    @cached_property
    def fingerprint(self) -> str:
        """The hub commit, or a fingerprint that is the same for every copy of a folder."""
        if self.folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", self.folder.name):
            changes = hashlib.sha256(json.dumps(self._overrides, sort_keys=True).encode()).hexdigest()
            return self.folder.name + (f"+{changes[:8]}" if self._overrides else "")
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        # Fine-tunes share their headers, so some bytes of every tensor count too.
        for name, tensor in sorted(self.tensors.items()):
            with tensor.file.open("rb") as file:
                file.seek(tensor.start + max(tensor.size - _SAMPLE_BYTES, 0) // 2)
                digest.update(name.encode() + file.read(min(_SAMPLE_BYTES, tensor.size)))
        return digest.hexdigest()[:40]


def _read_header(path: Path) -> dict[str, StoredTensor]:
    # The safetensors library gives no offsets, and does not say how short a file is.
    try:
        actual = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > actual:
                raise ValueError("it is cut short, or only a Git LFS pointer")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            tensors[name] = StoredTensor(
                path, name, entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start
            )
    except FileNotFoundError:
        hint = f", and so is {INDEX_FILE}; weights must be safetensors" if path.name == SINGLE_FILE else ""
        raise StartupError(f"{path} is missing{hint}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read {path} as safetensors: {error}") from None
    expected = max((tensor.start + tensor.size for tensor in tensors.values()), default=0)
    if actual < expected:
        raise StartupError(f"{path} is cut short: it has {actual:,} of {expected:,} bytes")
    if tensors and actual > expected:
        raise StartupError(f"{path} is damaged: it has {actual:,} bytes, where its header says {expected:,}")
    return tensors
