"""Reads tensors by name, so that a service touches only its own part of a checkpoint."""

import difflib
import logging
import re
import time

import torch
from safetensors import safe_open
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.config import fields_of
from triptych.core.errors import StartupError

logger = logging.getLogger(__name__)

FLOATS = ("F32", "BF16", "F16")
_PROGRESS_SECONDS = 3


class WeightReader:
    is_dry_run = False

    def __init__(self, checkpoint: Checkpoint, expected_bytes: int = 0) -> None:
        self.checkpoint = checkpoint
        self._expected_bytes, self._bytes, self._told_at = expected_bytes, 0, time.monotonic()

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def read(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOATS) -> Tensor:
        """The tensor maps the file, so only the part that is used is read. Copy what is to be kept."""
        if problem := self._problem(name, shape, types):
            raise StartupError(problem)
        stored = self.checkpoint.tensors[name]
        self._bytes += stored.size
        if self._expected_bytes and time.monotonic() - self._told_at > _PROGRESS_SECONDS:
            logger.info("loading: %d%%", min(100 * self._bytes // self._expected_bytes, 100))
            self._told_at = time.monotonic()
        with safe_open(stored.file, framework="pt") as file:
            tensor: Tensor = file.get_tensor(stored.name)
        return tensor

    def _problem(self, name: str, shape: tuple[int, ...], types: tuple[str, ...]) -> str | None:
        if not (stored := self.checkpoint.tensors.get(name)):
            return f"{name} is missing"
        if stored.dtype not in types:
            return f"{stored.name} has the type {stored.dtype}, which is no supported quantisation"
        if stored.shape == shape:
            return None
        wrong = [size for size, actual in zip(shape, stored.shape, strict=False) if size != actual]
        fields = "; ".join(dict.fromkeys(field for size in wrong for field in fields_of(size)))
        because = f" ({fields})" if fields else ""
        actual, implied = list(stored.shape), list(shape)
        return f"{stored.name} has the shape {actual}, but config.json implies {implied}{because}"


class DryRunReader(WeightReader):
    """Reads only the headers, and notes every problem instead of stopping at the first."""

    is_dry_run = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.asked: dict[str, tuple[int, ...]] = {}
        self.problems: dict[str, str] = {}

    def read(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOATS) -> Tensor:
        self.asked[name] = shape
        if problem := self._problem(name, shape, types):
            self.problems[name] = problem
        return torch.zeros(()).expand(shape)

    def findings(self, unused: str) -> tuple[list[str], list[str]]:
        """The problems, and the tensors that nothing asked for and that do not match the pattern `unused`."""
        missing = [name for name in self.problems if not self.has(name)]
        spare = [
            name for name in self.checkpoint.tensors if name not in self.asked and not re.search(unused, name)
        ]
        problems = [
            self.problems[name]
            + others
            + (_hint("the checkpoint has", name, spare) if name in missing else "")
            for name, others in _alike(list(self.problems))
        ]
        known = set(map(_kind, self.asked)) - set(map(_kind, missing))
        unexpected = [
            f"{name} is not expected{others}"
            + (
                "; config.json has fewer layers or experts"
                if _kind(name) in known
                else _hint("the nearest expected name is", name, missing or list(self.asked))
            )
            for name, others in _alike(spare)
        ]
        return problems, unexpected


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".#.", name)


def _alike(names: list[str]) -> list[tuple[str, str]]:
    """The first of those that differ only in their numbers, and how many more there are."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(_kind(name), []).append(name)
    return [(first, f", and {len(rest)} more like it" if rest else "") for first, *rest in kinds.values()]


def _hint(introduction: str, name: str, candidates: list[str]) -> str:
    nearest = difflib.get_close_matches(name, [first for first, _ in _alike(candidates)], n=1)
    return f"; {introduction} {nearest[0]}" if nearest else ""
