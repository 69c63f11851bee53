"""A checkpoint folder: its configs, its fingerprint and its safetensors headers. No weights are loaded."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from triptych.checkpoints.config import ConfigSection, apply_overrides
from triptych.checkpoints.quantizer_files import auto_gptq_file_name, find_quantization_config
from triptych.checkpoints.rope_overrides import overridden_rope_fields, override_config
from triptych.checkpoints.safetensors_header import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    StoredTensor,
    read_header,
)
from triptych.core.errors import StartupError

T = TypeVar("T")
Rename = tuple[str, str | Callable[[re.Match[str]], str]]
"""A regex and its replacement, as `re.sub` takes them."""

_TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
)
_FINGERPRINT_SAMPLE_BYTES = 256
"""Bytes from the middle of each tensor that go into a local folder's fingerprint."""


class Checkpoint:
    """A model's folder in the Hugging Face layout. `repo_id` is its hub name, if it came from the hub."""

    def __init__(self, folder: Path, repo_id: str | None = None) -> None:
        self.folder = folder
        self.repo_id = repo_id
        self.fetch_remote_header: Callable[[str], dict[str, StoredTensor]] | None = None
        """Fetches the header of a weight file that has not been downloaded yet, given the file's name."""
        self.is_in_repository: Callable[[str], bool] = lambda _: False
        """Returns whether the hub repository is known to have a file, cached or not."""
        self.processor_overrides: Mapping[str, Any] = {}
        """The server's `--mm-processor-kwargs`, which memory planning takes into account."""
        self._renames: Sequence[Rename] = ()
        self._config_overrides: Mapping[str, Any] = {}
        self._is_wanted: Callable[[str], bool] | None = None
        self._read_quantizer_file = cache(self.read_json)
        if not (folder / "config.json").is_file():
            raise StartupError(f"{folder} has no config.json, so it is not a checkpoint")
        self._saved_config = self.read_json("config.json")
        self.config = self._saved_config

    @property
    def name(self) -> str:
        """The model's name in messages: its hub name, or else its folder."""
        return self.repo_id or hub_name(self.folder) or str(self.folder)

    @property
    def commit(self) -> str | None:
        """The commit hash, if the folder is a snapshot in the hub cache."""
        is_snapshot = self.folder.parent.name == "snapshots" and re.fullmatch(
            "[0-9a-f]{40}", self.folder.name
        )
        return self.folder.name if is_snapshot else None

    def apply_overrides(self, overrides: Mapping[str, Any]) -> None:
        """Applies `--hf-overrides`, and the flags that stand for some, to `config`."""
        self.config = override_config(self._saved_config, overrides)
        self._config_overrides = overrides

    @property
    def overridden_rope_fields(self) -> set[str]:
        """Which of "rope_parameters", "rope_scaling" and "rope_theta" the overrides set."""
        return overridden_rope_fields(self._config_overrides)

    def set_tensor_renames(self, renames: Sequence[Rename]) -> None:
        """Sets the (regex, replacement) pairs that map a family's other tensor names to the expected ones.

        Call this before `tensors` is first read.
        """
        self._renames = renames

    def add_tensor_renames(self, renames: Sequence[Rename]) -> None:
        """Adds renames that apply after the family's own."""
        self._renames = (*self._renames, *renames)
        self.clear_cached_headers()

    def select_weight_files(self, is_wanted: Callable[[str], bool]) -> None:
        """Leaves out the shards in which `is_wanted` accepts no tensor's name, as it is after the renames."""
        self._is_wanted = is_wanted
        self.clear_cached_headers()

    def config_section(self, name: str, defaults: Mapping[str, Any]) -> ConfigSection:
        """Returns a sub-config such as "text_config", or the whole config for "", with `defaults` added."""
        if not name:
            return ConfigSection(self.config, defaults, prefix="")
        return ConfigSection(dict(self.config[name]), defaults, prefix=f"{name}.")

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The quantizer's settings with their `quant_method`, or {} if the weights are not quantized."""
        return find_quantization_config(self.config, self._read_quantizer_file)

    def has_weight(self, layer: str) -> bool:
        """Whether the checkpoint has the weight of a layer, in any format."""
        return any(f"{layer}.{suffix}" in self.tensors for suffix in ("weight", "weight_packed", "qweight"))

    @property
    def image_processor_config(self) -> dict[str, Any]:
        """The image processor's settings, from processor_config.json or else preprocessor_config.json."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested or self.read_json("preprocessor_config.json")

    @cached_property
    def video_processor_config(self) -> dict[str, Any]:
        """The video processor's settings, from processor_config.json or else a file of their own."""
        nested = self.read_json("processor_config.json").get("video_processor")
        return nested or self.read_json("video_preprocessor_config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The fields of generation_config.json that are not null."""
        # Older checkpoints keep these fields in config.json.
        text_config = self.config.get("text_config") or self.config.get("language_config") or {}
        fallback = text_config | self.config
        config = self.read_json("generation_config.json") or fallback
        return {name: value for name, value in config.items() if value is not None}

    def require_cached(self, *names: str) -> None:
        """Raises `StartupError` if the folder lacks any of these files, though the repository has it.

        A checkpoint may do without such a file, but one that has it would give other answers without it.
        """
        missing = [
            name for name in names if not (self.folder / name).exists() and self.is_in_repository(name)
        ]
        if missing:
            raise StartupError(
                f"{self.name} lacks {', '.join(missing)}, which the model has on the hub; "
                "start once with its hub name and a network to complete the cache"
            )

    def require_tokenizer(self) -> None:
        """Raises `StartupError` if the folder has no tokenizer, or lacks a file that transformers reads."""
        self.require_cached("tokenizer.json")
        if not (self.folder / "tokenizer.json").exists():
            self.require_cached(*_TOKENIZER_FILES, "merges.txt")
        if "added_tokens_decoder" not in self.read_json("tokenizer_config.json"):
            self.require_cached("special_tokens_map.json", "added_tokens.json")
        if not any((self.folder / name).exists() for name in _TOKENIZER_FILES):
            raise StartupError(f"{self.name} has no tokenizer.json")

    def read_json(self, name: str) -> dict[str, Any]:
        """Reads a JSON object from a file in the folder. A file that the model does not have gives {}."""
        return self._read_json_as(dict, "object", name)

    def read_json_list(self, name: str) -> list[Any]:
        """Like `read_json`, for a file that holds an array."""
        return self._read_json_as(list, "array", name)

    def _read_json_as(self, kind: type[T], kind_name: str, name: str) -> T:
        self.require_cached(name)
        path = self.folder / name
        try:
            value = json.loads(path.read_bytes())
        except FileNotFoundError:
            return kind()
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}") from None
        if not isinstance(value, kind):
            raise StartupError(f"{path} must hold a JSON {kind_name}")
        return value

    @property
    def weight_files(self) -> list[str]:
        """The names of the safetensors files that hold the weights, downloaded or not."""
        # The folder is not globbed, because it may also hold the same weights in another layout.
        if (self.folder / SAFE_WEIGHTS_NAME).exists():
            return [SAFE_WEIGHTS_NAME]
        weight_map = self.read_json(SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {})
        if not isinstance(weight_map, dict):
            index_path = self.folder / SAFE_WEIGHTS_INDEX_NAME
            raise StartupError(f"{index_path} must have an object as its weight_map")
        if is_wanted := self._is_wanted:
            weight_map = {name: file for name, file in weight_map.items() if is_wanted(self._rename(name))}
        filenames = {str(filename) for filename in weight_map.values()}
        return sorted(filenames) or [self._single_weight_file()]

    def _single_weight_file(self) -> str:
        """The name of the only weight file, which AutoGPTQ chooses itself."""
        name = auto_gptq_file_name(self.quantization_config)
        if name and ((self.folder / name).exists() or self.is_in_repository(name)):
            return name
        return SAFE_WEIGHTS_NAME

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The header entry of every tensor, by its name after `rename`. One error lists every bad file."""
        tensors: dict[str, StoredTensor] = {}
        problems = []
        for filename in self.weight_files:
            path = self.folder / filename
            if self.fetch_remote_header and not path.exists():
                # The first failure ends it, since each of the others would wait for the hub again.
                tensors |= self.fetch_remote_header(filename)
                continue
            try:
                tensors |= read_header(path)
            except StartupError as error:
                problems.append(str(error))
        if problems:
            raise StartupError("\n".join(problems))
        return {self._rename(name): tensor for name, tensor in tensors.items()}

    def _rename(self, name: str) -> str:
        for pattern, replacement in self._renames:
            name = re.sub(pattern, replacement, name)
        return name

    def clear_cached_headers(self) -> None:
        """Makes `tensors` read the headers again when it is next used."""
        vars(self).pop("tensors", None)

    @cached_property
    def fingerprint(self) -> str:
        """A string that identifies the weights and the config, and is the same for every copy of them.

        For a hub snapshot it is the commit hash, plus a hash of any config overrides. For any other folder it
        is a hash of the config and of a sample of each tensor.
        """
        if commit := self.commit:
            if not self._config_overrides:
                return commit
            overrides = json.dumps(self._config_overrides, sort_keys=True)
            overrides_hash = hashlib.sha256(overrides.encode()).hexdigest()
            return f"{commit}+{overrides_hash[:8]}"

        # Cache keys depend on this, so it does not change with the way in which rotary settings are merged.
        config = apply_overrides(self._saved_config, self._config_overrides)
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        # Fine-tunes of one model have identical headers, so some bytes of every tensor are hashed too.
        for name, tensor in sorted(self.tensors.items()):
            sample_size = min(_FINGERPRINT_SAMPLE_BYTES, tensor.nbytes)
            with tensor.file.open("rb") as file:
                file.seek(tensor.offset + (tensor.nbytes - sample_size) // 2)
                digest.update(name.encode() + file.read(sample_size))
        return digest.hexdigest()[:40]


def hub_name(folder: Path) -> str | None:
    """Returns owner/name for a folder in the hub's cache, which is models--owner--name/snapshots/commit."""
    repo_folder = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not repo_folder.startswith("models--"):
        return None
    return repo_folder.removeprefix("models--").replace("--", "/")
