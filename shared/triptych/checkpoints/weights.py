"""Reads tensors by name, so that a service touches only its own part of a checkpoint."""

import difflib

import torch
from safetensors import safe_open
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError

_PLAIN_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def read_tensor(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Tensor:
    """The tensor may map the file; copy what is to be kept."""
    stored = checkpoint.tensors.get(name)
    if stored is None:
        nearest = difflib.get_close_matches(name, checkpoint.tensors, n=1)
        hint = f"; the nearest name is {nearest[0]}" if nearest else ""
        raise StartupError(f"{checkpoint.folder} has no tensor {name}{hint}")
    if stored.shape != shape:
        raise StartupError(
            f"{name} in {stored.file} has the shape {list(stored.shape)}, "
            f"but config.json implies {list(shape)}"
        )
    with safe_open(stored.file, framework="pt") as file:
        tensor: Tensor = file.get_tensor(name)
    if tensor.dtype not in _PLAIN_TYPES:
        raise StartupError(f"{name} in {stored.file} is {tensor.dtype}; quantised weights are not supported")
    return tensor
