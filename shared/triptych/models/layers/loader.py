"""Reads a checkpoint's tensors into linear layers, norms and tables on the kernels' device."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.linear_weights import read_weight
from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import WeightReader
from triptych.core.errors import StartupError
from triptych.core.settings import INTEGER_BITS
from triptych.kernels.interface import Activation, Kernels, Linear, Norm
from triptych.kernels.quantization import Weight, quantize_fp8
from triptych.kernels.split_linear import pack_fused
from triptych.models.layers.tensor_parallel import TensorParallelGroup
from triptych.models.specs import NormSpec

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
}
_GATED_ACTIVATIONS = {
    "gelu_pytorch_tanh": Activation.GEGLU_TANH,
    "silu": Activation.SWIGLU,
}

Parallelism = Literal["column", "row"] | None
"""How tensor-parallel ranks split a linear layer: "column" splits its outputs and "row" its inputs."""


def get_activation(name: str, *, gated: bool = False) -> Activation:
    """Returns the kernels' activation for its name in transformers."""
    activations = _GATED_ACTIVATIONS if gated else _ACTIVATIONS
    if name not in activations:
        raise StartupError(f"config.json names the activation {name!r}; supported: {', '.join(activations)}")
    return activations[name]


@dataclass(frozen=True)
class WeightLoader:
    """Loads the tensors under one name prefix. With a dry-run reader it only records what it would read."""

    reader: WeightReader
    kernels: Kernels
    tp_group: TensorParallelGroup = field(default_factory=TensorParallelGroup)
    quantization: str | None = None
    """What linear layers are converted to: "int8", "int4", or "fp8" if they are not quantized already."""
    small_batch: bool = False
    """Whether most calls of the layers will have few tokens, which decides how the kernels pack them."""
    prefix: str = ""
    required_biases: str = ""
    """A regex for the linear layers that must have a bias in the checkpoint. Any other may have one."""
    tower_cache_dtype: str = "auto"
    """The `KVCacheSpec.dtype` of a tower whose tokens attend to whole sequences."""

    @property
    def checkpoint(self) -> Checkpoint:
        return self.reader.checkpoint

    @property
    def unquantized(self) -> "WeightLoader":
        """A loader for the layers that are never quantized at load: routers and a tower's first."""
        return replace(self, quantization=None)

    @property
    def integer_bits(self) -> int:
        """The width of the weights in integer products, or 0 if products are in floating point."""
        return INTEGER_BITS.get(self.quantization or "", 0)

    @property
    def for_head(self) -> "WeightLoader":
        """A loader for a language model's head, which has 8 bits under integer products, and else its own."""
        return replace(self, quantization="int8" if self.integer_bits else None)

    def child(self, name: str) -> "WeightLoader":
        """Returns the loader of the submodule `name`."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        """Whether the checkpoint has the tensor `name`."""
        return self.reader.has(self.prefix + name)

    def has_weight(self, name: str) -> bool:
        """Whether the checkpoint has the weight of the layer `name`, quantized or not."""
        return self.checkpoint.has_weight(self.prefix + name)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor as stored, mapped from its file. Copy it to keep it."""
        return self.reader.read(self.prefix + name, shape)

    def parameter(self, name: str, *shape: int) -> Tensor:
        """Returns a copy of a tensor on the kernels' device and in their dtype."""
        return self.tensor(name, *shape).to(self.kernels.device, self.kernels.dtype, copy=True)

    def embedding(self, name: str, num_embeddings: int, embedding_dim: int) -> Tensor:
        """Returns an embedding table on the kernels' device, in its stored dtype."""
        return self.table(f"{name}.weight", num_embeddings, embedding_dim)

    def table(self, name: str, *shape: int) -> Tensor:
        """Returns a copy of a tensor on the kernels' device, in its stored dtype."""
        table = self.tensor(name, *shape)
        return table if self.reader.is_dry_run else table.to(self.kernels.device, copy=True)

    def weight(
        self, name: str, out_features: int, in_features: int, parallel: Parallelism = None, unit: int = 1
    ) -> Weight:
        """Returns this rank's shard of a linear layer's weight, quantized or not. Shards are whole units."""
        rows = slice(0, int(out_features))
        columns = slice(0, int(in_features))
        if parallel == "column":
            rows = self.tp_group.shard(out_features, unit)
        elif parallel == "row":
            columns = self.tp_group.shard(in_features, unit)
        return read_weight(self.reader, self.prefix + name, Shard(out_features, in_features, rows, columns))

    def linear(
        self,
        out_features: dict[str, int],
        in_features: int,
        activation: Activation = Activation.NONE,
        parallel: Parallelism = None,
        unit: int = 1,
    ) -> Linear:
        """Loads linear layers with the same input as one. `out_features` maps each name to its width."""
        weights = [
            self.weight(name, width, in_features, parallel, unit) for name, width in out_features.items()
        ]
        return self.pack(weights, self.bias(out_features, parallel, unit), activation)

    def fused_gate_up(
        self, name: str, intermediate_size: int, in_features: int, activation: Activation
    ) -> Linear:
        """Loads a gated layer whose weight stacks the gate on the up projection. Ranks split each half."""
        out_features = 2 * intermediate_size
        gate_rows = self.tp_group.shard(intermediate_size)
        up_rows = slice(gate_rows.start + int(intermediate_size), gate_rows.stop + int(intermediate_size))
        columns = slice(0, int(in_features))
        weights = [
            read_weight(self.reader, self.prefix + name, Shard(out_features, in_features, rows, columns))
            for rows in (gate_rows, up_rows)
        ]
        bias = self.bias({name: out_features})
        if bias is not None:
            bias = torch.cat([bias[gate_rows], bias[up_rows]])
        return self.pack(weights, bias, activation)

    def bias(
        self, out_features: dict[str, int], parallel: Parallelism = None, unit: int = 1
    ) -> Tensor | None:
        """Returns this rank's biases of the layers that `linear` would load as one, if any has a bias."""
        has_bias = any(self._has_bias(name) for name in out_features)
        # The outputs of a row-parallel layer are summed over the ranks, so only one adds the bias.
        if not has_bias or (parallel == "row" and not self.tp_group.is_first_rank):
            return None
        biases = []
        for name, width in out_features.items():
            bias = self.tensor(f"{name}.bias", width).float() if self._has_bias(name) else torch.zeros(width)
            if parallel == "column":
                bias = bias[self.tp_group.shard(width, unit)]
            biases.append(bias)
        return torch.cat(biases)

    def pack(
        self, weights: Sequence[Weight], bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Linear:
        """Concatenates [out_features, in_features] weights into one layer in the kernels' layout."""
        if self.reader.is_dry_run:
            num_rows = sum(weight.shape[0] for weight in weights)
            out_features = num_rows // 2 if activation.is_gated else num_rows
            return Linear(torch.empty(0), None, activation, weights[0].shape[1], out_features)
        if self.quantization == "fp8":
            weights = [quantize_fp8(weight) if isinstance(weight, Tensor) else weight for weight in weights]
        return pack_fused(
            self.kernels,
            weights,
            bias,
            activation,
            small_batch=self.small_batch,
            integer_bits=self.integer_bits,
        )

    def norm(self, spec: NormSpec, size: int) -> Norm:
        """Loads an RMSNorm or a LayerNorm over `size` elements."""
        if not spec.has_weight:
            ones = torch.ones(int(size), dtype=self.kernels.dtype, device=self.kernels.device)
            return Norm(ones, None, spec.eps)
        weight = self.parameter(f"{spec.name}.weight", size)
        if spec.weight_offset:
            weight += spec.weight_offset
        bias = self.parameter(f"{spec.name}.bias", size) if spec.is_layer_norm else None
        return Norm(weight, bias, spec.eps)

    def rms_norm(self, name: str, size: int, eps: float) -> Norm:
        return self.norm(NormSpec(name, eps), size)

    def layer_norm(self, name: str, size: int, eps: float) -> Norm:
        return self.norm(NormSpec(name, eps, is_layer_norm=True), size)

    def _has_bias(self, name: str) -> bool:
        """Whether a layer's bias is to be read. A required one is, so that its absence is reported."""
        if self.required_biases and re.search(self.required_biases, self.prefix + name):
            return True
        return self.has(f"{name}.bias")
