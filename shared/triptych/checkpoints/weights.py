"""Reads tensors one at a time by name, so that each stage touches only its own part of a checkpoint."""

import logging
import time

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
