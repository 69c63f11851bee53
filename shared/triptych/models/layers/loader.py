"""Builds layers from a checkpoint's tensors. With a dry reader, it only says what it would read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.formats import Shard, read_weight
from triptych.checkpoints.weights import WeightReader
from triptych.core.errors import StartupError
from triptych.kernels.interface import Activation, Kernels, Linear, Norm
from triptych.kernels.quantization import Weight, concat_weights, quantize_fp8
from triptych.models.layers.tensor_parallel import TensorParallelGroup

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
}
Cut = Literal["outputs", "inputs"] | None
"""What the ranks divide among them."""


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"config.json names the activation {name!r}; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Loader:
    reader: WeightReader
    kernels: Kernels
    ranks: TensorParallelGroup = field(default_factory=TensorParallelGroup)
    to_fp8: bool = False
    small_batch: bool = False
    prefix: str = ""
    biased: str = ""
    """As in Family."""

    @property
    def checkpoint(self) -> Checkpoint:
        return self.reader.checkpoint

    @property
    def exact(self) -> "Loader":
        """For the layers that are never quantised at load: heads, routers and the first of a tower."""
        return replace(self, to_fp8=False)

    def under(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.reader.has(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.reader.read(self.prefix + name, shape)

    def table(self, name: str, rows: int, width: int) -> Tensor:
        """An embedding table, in its stored type."""
        table = self.tensor(f"{name}.weight", rows, width)
        return table if self.reader.is_dry_run else table.to(self.kernels.device, copy=True)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.tensor(name, *shape).to(self.kernels.device, self.kernels.dtype, copy=True)

    def weight(self, name: str, outputs: int, inputs: int, cut: Cut = None, unit: int = 1) -> Weight:
        rows = self.ranks.share(outputs, unit) if cut == "outputs" else slice(0, int(outputs))
        columns = self.ranks.share(inputs, unit) if cut == "inputs" else slice(0, int(inputs))
        return read_weight(self.reader, self.prefix + name, Shard(outputs, inputs, rows, columns))

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        activation: Activation = Activation.NONE,
        cut: Cut = None,
        unit: int = 1,
    ) -> Linear:
        """One layer from several that read the same input. `outputs` gives each one's name and width."""
        weights = [self.weight(name, width, inputs, cut, unit) for name, width in outputs.items()]
        biases = []
        # Parts that are added up need the bias only once.
        if any(map(self._has_bias, outputs)) and (cut != "inputs" or self.ranks.is_first):
            for name, width in outputs.items():
                bias = (
                    self.tensor(f"{name}.bias", width).float() if self._has_bias(name) else torch.zeros(width)
                )
                biases.append(bias[self.ranks.share(width, unit)] if cut == "outputs" else bias)
        return self.pack(weights, torch.cat(biases) if biases else None, activation)

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Linear:
        if self.reader.is_dry_run:
            outputs = sum(each.shape[0] for each in weights) // (2 if activation is Activation.SWIGLU else 1)
            return Linear(torch.empty(0), None, activation, weights[0].shape[1], outputs)
        weights = [
            quantize_fp8(each) if self.to_fp8 and isinstance(each, Tensor) else each for each in weights
        ]
        return self.kernels.pack(concat_weights(weights), bias, activation, small_batch=self.small_batch)

    def rms_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", width), None, epsilon)

    def layer_norm(self, name: str, width: int, epsilon: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", width), self.vector(f"{name}.bias", width), epsilon)

    def _has_bias(self, layer: str) -> bool:
        return self.has(f"{layer}.bias") or bool(self.biased and re.search(self.biased, self.prefix + layer))
