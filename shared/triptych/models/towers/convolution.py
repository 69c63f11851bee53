"""A convolution over three neighbouring frames, as one product."""

from torch import Tensor

from triptych.kernels.interface import Activation, Linear
from triptych.models.layers.loader import WeightLoader

_TAPS = 3


def load_convolution(layer: WeightLoader, inputs: int, outputs: int) -> Linear:
    weight = layer.tensor("weight", outputs, inputs, _TAPS).transpose(1, 2).flatten(1)
    return layer.unquantized.pack([weight], layer.tensor("bias", outputs), Activation.GELU)


def neighbourhoods(frames: Tensor, stride: int) -> Tensor:
    """Overlapping views of padded frames, one row for each output."""
    return frames.view(-1).unfold(0, _TAPS * frames.shape[1], stride * frames.shape[1])
