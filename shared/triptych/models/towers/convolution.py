"""The Conv1d and GELU with which audio towers begin, computed as one GEMM over neighboring frames."""

from torch import Tensor

from triptych.kernels.interface import Activation
from triptych.models.layers.loader import WeightLoader

_KERNEL_SIZE = 3


class Conv1dGelu:
    """A Conv1d with a kernel of three frames and no padding, followed by GELU."""

    def __init__(self, loader: WeightLoader, in_channels: int, out_channels: int, *, stride: int) -> None:
        self._kernels = loader.kernels
        self._stride = stride
        self.out_channels = int(out_channels)
        weight = loader.tensor("weight", out_channels, in_channels, _KERNEL_SIZE).transpose(1, 2).flatten(1)
        bias = loader.tensor("bias", out_channels)
        self._linear = loader.unquantized.pack([weight], bias, Activation.GELU)

    def forward(self, frames: Tensor, out: Tensor, *, add: bool = False) -> None:
        """Convolves contiguous [num_frames, in_channels] frames, and writes or adds the result to `out`."""
        in_channels = frames.shape[1]
        # Overlapping views, each of the three frames of one output, so nothing is copied.
        unfolded = frames.view(-1).unfold(0, _KERNEL_SIZE * in_channels, self._stride * in_channels)
        self._kernels.linear(unfolded, self._linear, out, add=add)
