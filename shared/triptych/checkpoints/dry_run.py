"""Runs a loader on a checkpoint's headers alone, and lists the tensors that are missing or unexpected."""

import difflib
import re
from collections.abc import Iterable

import torch
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.weights import FLOAT_DTYPES, WeightReader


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
