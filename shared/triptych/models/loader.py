"""Builds layers from a checkpoint's tensors."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.weights import read_tensor
from triptych.core.errors import StartupError
from triptych.kernels.interface import Activation, Kernels, Linear, Norm

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"config.json names the activation {name!r}; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    kernels: Kernels
    few_rows: bool = False
    prefix: str = ""

    def under(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        return read_tensor(self.checkpoint, self.prefix + name, shape)

    def table(self, name: str, rows: int, width: int) -> Tensor:
        """An embedding table, in its stored type."""
        return self.tensor(f"{name}.weight", rows, width).clone()

    def linear(
        self, outputs: dict[str, int], inputs: int, activation: Activation = Activation.NONE
    ) -> Linear:
        """One layer from several that read the same input. `outputs` gives each one's name and width."""
        weights = [self.tensor(f"{name}.weight", width, inputs) for name, width in outputs.items()]
        biases = [
            self.tensor(f"{name}.bias", width).float() if self.has(f"{name}.bias") else torch.zeros(width)
            for name, width in outputs.items()
        ]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        biased = any(self.has(f"{name}.bias") for name in outputs)
        return self.pack(weight, torch.cat(biases) if biased else None, activation)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Linear:
        return self.kernels.pack(weight, bias, activation, few_rows=self.few_rows)

    def rms_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self._vector(f"{name}.weight", width), None, epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self._vector(f"{name}.weight", width), self._vector(f"{name}.bias", width), epsilon)

    def _vector(self, name: str, width: int) -> Tensor:
        return self.tensor(name, width).to(self.kernels.dtype, copy=True)
