"""Carries an image processor's tensors, whose names, types and shapes vary, as the two inputs of a tower."""

import json
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from triptych.models.processing import MediaInputs, float32_bytes
from triptych.models.towers.interface import TowerInputs

VALUES = "values"
"""[1, num_values] The elements of all tensors. Their integers are sizes and masks, which float32 holds."""
SHAPES = "shapes"
"""[1, num_bytes] The bytes of a JSON object that gives each tensor's dtype and shape."""
_DTYPES = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}


def pack_inputs(tensors: Mapping[str, Tensor]) -> MediaInputs:
    """Returns the tower's inputs for an image processor's tensors."""
    values = np.concatenate([tensor.numpy().reshape(-1) for tensor in tensors.values()], dtype=np.float32)
    shape_bytes = np.frombuffer(_describe(tensors), np.uint8)
    return {VALUES: values[None], SHAPES: shape_bytes.astype(np.float32)[None]}


def packed_bytes(tensors: Mapping[str, Tensor]) -> int:
    """Returns the size of what `pack_inputs` would."""
    return float32_bytes(sum(tensor.numel() for tensor in tensors.values()) + len(_describe(tensors)))


def unpack_inputs(inputs: TowerInputs) -> dict[str, Tensor]:
    """Reverses `pack_inputs`. Raises some exception if the inputs do not come from it."""
    shapes = json.loads(inputs[SHAPES].byte().numpy().tobytes())
    parts = inputs[VALUES].flatten().split([math.prod(shape) for _, *shape in shapes.values()])
    return {
        name: part.view(shape).to(_DTYPES[kind])
        for (name, (kind, *shape)), part in zip(shapes.items(), parts, strict=True)
    }


def _describe(tensors: Mapping[str, Tensor]) -> bytes:
    return json.dumps({name: [_kind(tensor), *tensor.shape] for name, tensor in tensors.items()}).encode()


def _kind(tensor: Tensor) -> str:
    if tensor.dtype == torch.bool:
        return "bool"
    # Where no pixels are made, they stay bytes.
    return "float" if tensor.is_floating_point() or tensor.dtype == torch.uint8 else "int"
