"""Reads tensors one at a time by name, so that each stage touches only its own part of a checkpoint."""

import difflib
import logging
import re
import time
from collections.abc import Iterable

import torch
from safetensors import safe_open
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.config import sources_of
from triptych.core.errors import StartupError

logger = logging.getLogger(__name__)

FLOAT_DTYPES = ("F32", "BF16", "F16")
"""The safetensors dtypes of unquantized tensors."""
_PROGRESS_INTERVAL_SECONDS = 3


class WeightReader:
    """Reads a checkpoint's tensors, checking the shape and dtype of each.

    `expected_bytes` is the total that the caller will read. If it is given, a slow load logs its progress.
    """

    is_dry_run = False
    """Whether `read` returns placeholders that have the right shape and no data."""

    def __init__(self, checkpoint: Checkpoint, expected_bytes: int = 0) -> None:
        self.checkpoint = checkpoint
        self._expected_bytes = expected_bytes
        self._bytes_read = 0
        self._last_log_time = time.monotonic()

    def has(self, name: str) -> bool:
        """Returns whether the checkpoint has a tensor of this name."""
        return name in self.checkpoint.tensors

    def read(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOAT_DTYPES) -> Tensor:
        """Returns a tensor, or raises `StartupError` unless it exists with `shape` and one of `dtypes`.

        The result is memory-mapped, so only the part that is used is read from disk. Copy it to keep it.
        """
        if problem := self._find_problem(name, shape, dtypes):
            raise StartupError(problem)
        stored = self.checkpoint.tensors[name]
        self._bytes_read += stored.nbytes
        self._log_progress()
        with safe_open(stored.file, framework="pt") as file:
            tensor: Tensor = file.get_tensor(stored.name)
        return tensor

    def _log_progress(self) -> None:
        if self._expected_bytes and time.monotonic() - self._last_log_time > _PROGRESS_INTERVAL_SECONDS:
            logger.info("loading: %d%%", min(100 * self._bytes_read // self._expected_bytes, 100))
            self._last_log_time = time.monotonic()

    def _find_problem(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> str | None:
        """Returns a message if the tensor is missing or has the wrong dtype or shape, and otherwise None."""
        stored = self.checkpoint.tensors.get(name)
        if stored is None:
            layer = name.removesuffix(".weight")
            if self.checkpoint.has_weight(layer):
                return f"{layer} is quantised, which is not supported for this kind of layer"
            return f"{name} is missing"
        if stored.dtype not in dtypes:
            return f"{stored.name} has the type {stored.dtype}, which is no supported quantisation"
        if stored.shape == shape:
            return None

        config_fields: list[str] = []
        for expected, actual in zip(shape, stored.shape, strict=False):
            if expected != actual:
                config_fields += sources_of(expected)
        message = f"{stored.name} has the shape {list(stored.shape)}, but config.json implies {list(shape)}"
        if config_fields:
            message += f" ({'; '.join(dict.fromkeys(config_fields))})"
        return message


class DryRunReader(WeightReader):
    """A reader that checks the headers only, and records every problem instead of raising the first."""

    is_dry_run = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.expected_shapes: dict[str, tuple[int, ...]] = {}
        """The expected shape of each tensor that the model has read, by name."""
        self.problems: dict[str, str] = {}
        """The message for each of those tensors that is missing or does not match, by name."""

    def read(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOAT_DTYPES) -> Tensor:
        """Records the read and any problem with it, and returns zeros of `shape` that take no memory."""
        self.expected_shapes[name] = shape
        if problem := self._find_problem(name, shape, dtypes):
            self.problems[name] = problem
        return torch.zeros(()).expand(shape)

    def findings(self, ignore_pattern: str) -> tuple[list[str], list[str]]:
        """Returns the messages for missing or mismatched tensors, and the messages for unexpected ones.

        A tensor is unexpected if the model never read it and its name does not match the regex
        `ignore_pattern`. Tensors whose names differ only in a layer or expert index get one message.
        """
        missing = [name for name in self.problems if not self.has(name)]
        unread = [name for name in self.checkpoint.tensors if name not in self.expected_shapes]
        unexpected = [name for name in unread if not re.search(ignore_pattern, name)]
        return self._describe_problems(missing, unexpected), self._describe_unexpected(missing, unexpected)

    def _describe_problems(self, missing: list[str], unexpected: list[str]) -> list[str]:
        """Lists the problems. For a missing tensor, it suggests an unexpected one with a similar name."""
        messages = []
        for name, *similar in _group_by_pattern(self.problems):
            message = self.problems[name] + _and_more(similar)
            if name in missing and (closest := _closest_name(name, unexpected)):
                message += f"; the checkpoint has {closest}"
            messages.append(message)
        return messages

    def _describe_unexpected(self, missing: list[str], unexpected: list[str]) -> list[str]:
        """Lists the unexpected tensors, each with its likely cause if there is one."""
        read_patterns = {_name_pattern(name) for name in self.expected_shapes}
        missing_patterns = {_name_pattern(name) for name in missing}
        loaded_patterns = read_patterns - missing_patterns
        messages = []
        for name, *similar in _group_by_pattern(unexpected):
            message = f"{name} is not expected{_and_more(similar)}"
            if _name_pattern(name) in loaded_patterns:
                message += "; config.json has fewer layers or experts"
            elif closest := _closest_name(name, missing or self.expected_shapes):
                message += f"; the nearest expected name is {closest}"
            messages.append(message)
        return messages


def _name_pattern(name: str) -> str:
    """Replaces the layer and expert indices in a tensor name with `#`."""
    return re.sub(r"\.\d+\.", ".#.", name)


def _group_by_pattern(names: Iterable[str]) -> list[list[str]]:
    """Groups the tensor names that differ only in their indices, keeping their order."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_name_pattern(name), []).append(name)
    return list(groups.values())


def _and_more(similar: list[str]) -> str:
    return f", and {len(similar)} more like it" if similar else ""


def _closest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Returns the candidate most like `name`, if any is close. Only the first of each pattern is tried."""
    first_names = [group[0] for group in _group_by_pattern(candidates)]
    matches = difflib.get_close_matches(name, first_names, n=1)
    return matches[0] if matches else None
