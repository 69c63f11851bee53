"""The convolutions with which audio towers begin, each computed as one GEMM over neighboring frames."""

from torch import Tensor

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.interface import Activation
from triptych.models.layers.loader import WeightLoader

_KERNEL_SIZE = 3
_STRIDE = 2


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


class StridedConv2d:
    """A 3 x 3 Conv2d with a stride of 2 and a padding of 1.

    Its input and output are [time, frequency, channels]. It takes one chunk at a time, in buffers that it
    keeps, since the patches of a second of audio take many megabytes.
    """

    KERNEL_SHAPE = (_KERNEL_SIZE, _KERNEL_SIZE)

    def __init__(
        self,
        loader: WeightLoader,
        input_shape: tuple[int, int, int],
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
    ) -> None:
        """`input_shape` is that of the longest chunk. `weight` is [out, in, time, frequency]."""
        kernels = loader.kernels
        num_frames, num_bins, in_channels = input_shape
        out_channels = len(weight)
        self._kernels = kernels
        self.output_shape = (cdiv(num_frames, _STRIDE), cdiv(num_bins, _STRIDE), out_channels)
        self._linear = loader.unquantized.pack([weight.permute(0, 2, 3, 1).flatten(1)], bias, activation)

        num_patches = self.output_shape[0] * self.output_shape[1]
        self._patches = kernels.allocate_activations(num_patches, self._linear.in_features)
        self._output = kernels.allocate_activations(num_patches, out_channels)
        self._padded = self._output.new_zeros(num_frames + 2, num_bins + 2, in_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Returns a view of the output buffer, which the next call overwrites."""
        padded = self._padded[: len(x) + 2]
        padded[1:-1, 1:-1] = x
        padded[-1] = 0
        patches = padded.unfold(0, _KERNEL_SIZE, _STRIDE).unfold(1, _KERNEL_SIZE, _STRIDE)
        patches = patches.permute(0, 1, 3, 4, 2)
        num_frames, num_bins = patches.shape[:2]
        rows = slice(num_frames * num_bins)
        self._patches[rows].view(patches.shape).copy_(patches)
        self._kernels.linear(self._patches[rows], self._linear, self._output[rows])
        return self._output[rows].view(num_frames, num_bins, -1)
