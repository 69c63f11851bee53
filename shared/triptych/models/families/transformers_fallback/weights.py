"""Fills a transformers model from a checkpoint through the `WeightLoader`, which checks every tensor."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from triptych.checkpoints.fused_experts import FusedExperts, IntegerExperts
from triptych.checkpoints.weights import FLOAT_DTYPES
from triptych.core.errors import StartupError
from triptych.kernels.quantization import Weight
from triptych.models.families.transformers_fallback.model import Model
from triptych.models.families.transformers_fallback.modules import (
    PackedExperts,
    PackedLinear,
    RouterWeight,
    linear_shape,
)
from triptych.models.families.transformers_fallback.tensor_names import Conversion, TensorNames
from triptych.models.layers.loader import Parallelism, WeightLoader

_INTEGER_DTYPES = ("I64", "I32", "U8", "BOOL")
_ROUTER_NAMES = ("gate", "router")

_ExpertWeights = tuple[list[Weight], Weight]
"""One rank's shard of an expert: its gate and up projections, and its down projection."""


class CheckpointSource:
    """The `ModuleSource` that reads a checkpoint, or with a dry-run reader only its headers."""

    def __init__(self, model: Model, loader: WeightLoader) -> None:
        self._model = model
        self._loader = loader
        self._reader = loader.reader
        self._tp_group = loader.tp_group
        self.device = loader.kernels.device
        self.dtype = loader.kernels.dtype
        self.tp_size = loader.tp_group.size
        self._conversions = TensorNames(model.root).conversions(loader.checkpoint.tensors)
        self._converted = self._convert_headers()
        self._tied_head: PackedLinear | None = None

    def linear(self, name: str, module: Any, parallel: Parallelism) -> PackedLinear:
        if name == self._model.head_name and self._tied_head:
            return self._tied_head
        out_features, in_features = linear_shape(module)
        rows = self._tp_group.shard(out_features) if parallel == "column" else slice(None)
        columns = self._tp_group.shard(in_features) if parallel == "row" else slice(None)
        weight_name = self._untie(f"{name}.weight")
        weight: Weight
        if isinstance(module, Conv1D) and self._is_unquantized(weight_name):
            weight = self._read(weight_name, (in_features, out_features)).T[rows, columns]
        elif weight_name in self._converted:
            weight = self._read(weight_name, (out_features, in_features))[rows, columns]
        else:
            weight = self._loader.weight(
                weight_name.removesuffix(".weight"), out_features, in_features, parallel
            )

        bias = None
        # The outputs of a row-parallel layer are summed over the ranks, so only one adds the bias.
        if module.bias is not None and (parallel != "row" or self._tp_group.is_first_rank):
            bias = self._read(self._untie(f"{name}.bias"), (out_features,))[rows].float()
        loader = self._loader
        if name == self._model.head_name:
            loader = loader.for_head
        elif name.rpartition(".")[2] in _ROUTER_NAMES or "embed" in name:
            loader = loader.unquantized
        tp_group = self._tp_group if parallel == "row" else None
        return PackedLinear(loader.kernels, loader.pack([weight], bias), tp_group)

    def experts(self, name: str, module: Any) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        names = (f"{name}.gate_up_proj" if module.has_gate else f"{name}.up_proj", f"{name}.down_proj")
        up_projs = []
        down_projs = []
        is_separate = all(
            each in self._conversions and self._conversions[each].stacks_experts for each in names
        )
        read_experts = self._read_separate_experts if is_separate else self._read_stacked_experts
        for up_weights, down_weight in read_experts(module, *names):
            up_projs.append(self._loader.pack(up_weights))
            down_projs.append(self._loader.pack([down_weight]))
        activation = module._apply_gate if module.has_gate else module.act_fn
        return PackedExperts(self._loader.kernels, up_projs, activation, down_projs, self._tp_group)

    def embedding(self, name: str, module: nn.Embedding) -> Callable[[Tensor], Tensor]:
        weight_name = self._untie(f"{name}.weight")
        head_name = self._model.head_name
        is_tied = weight_name == self._untie(f"{head_name}.weight")
        if is_tied and self._is_unquantized(weight_name) and not self._loader.integer_bits:
            self._tied_head = self.linear(head_name, self._model.root.get_submodule(head_name), None)
            return self._tied_head.look_up
        table = self._read(weight_name, tuple(module.weight.shape))
        # Under integer products a table is left in its file, as a native model's is.
        if not self._reader.is_dry_run and not self._loader.integer_bits:
            table = table.to(self.device, copy=True)
        return functools.partial(functional.embedding, weight=table)

    def tensor(self, name: str, like: Tensor) -> Tensor:
        name = self._untie(name)
        is_matrix = like.dim() == 2 and name.endswith(".weight")
        if is_matrix and name not in self._converted:
            # It may be a quantized linear layer of the model's own class.
            stored = self._loader.weight(name.removesuffix(".weight"), *like.shape).float()
        else:
            stored = self._read(
                name, tuple(like.shape), FLOAT_DTYPES if like.is_floating_point() else _INTEGER_DTYPES
            )
        if self._reader.is_dry_run:
            return stored
        needs_float32 = any(each in name for each in self._model.root._keep_in_fp32_modules_strict)
        tensor = stored.to(self.device, torch.float32 if needs_float32 else like.dtype, copy=True)
        if (
            is_matrix
            and self._model.is_in_decoder(name)
            and self.device.type == "cpu"
            and self.dtype == torch.float32
        ):
            router_weight = tensor.as_subclass(RouterWeight)
            router_weight.linear = PackedLinear(self._loader.kernels, self._loader.unquantized.pack([tensor]))
            return router_weight
        return tensor

    def _untie(self, name: str) -> str:
        """Returns the name of the tensor that stands in for a tied one which the checkpoint leaves out."""
        if self._is_stored(name):
            return name
        tied: dict[str, str] = self._model.root.all_tied_weights_keys
        stored_twins = (
            target for target, source in tied.items() if source == name and self._is_stored(target)
        )
        return tied.get(name) or next(stored_twins, name)

    def _is_stored(self, name: str) -> bool:
        """Whether the checkpoint has a tensor, be it quantized or in need of conversion."""
        is_weight = name.endswith(".weight") and self._loader.has_weight(name.removesuffix(".weight"))
        return is_weight or self._reader.has(name) or name in self._converted

    def _is_unquantized(self, name: str) -> bool:
        """Whether a weight is stored in floating point, or not at all. Quantizers transpose a `Conv1D`."""
        stored = self._loader.checkpoint.tensors.get(name)
        return stored.dtype in FLOAT_DTYPES if stored else not self._is_stored(name)

    def _read_separate_experts(self, module: Any, up_name: str, down_name: str) -> Iterator[_ExpertWeights]:
        """Reads experts that are stored as linear layers, quantized or not, without stacking them."""
        num_experts, hidden_size, size = module.down_proj.shape
        for expert in range(num_experts):
            up_layers = self._conversions[up_name].expert_layers(expert)
            [down_layer] = self._conversions[down_name].expert_layers(expert)
            up_weights = [self._loader.weight(layer, size, hidden_size, "column") for layer in up_layers]
            yield up_weights, self._loader.weight(down_layer, hidden_size, size, "row")

    def _read_stacked_experts(self, module: Any, up_name: str, down_name: str) -> Iterator[_ExpertWeights]:
        """Reads experts that are stored as two 3-D tensors."""
        num_experts, hidden_size, size = module.down_proj.shape
        if module.is_transposed:
            hidden_size, size = size, hidden_size
        num_parts = 2 if module.has_gate else 1
        up = self._read_stacked(up_name, (num_experts, num_parts * size, hidden_size), module.is_transposed)
        down = self._read_stacked(down_name, (num_experts, hidden_size, size), module.is_transposed)
        hidden = slice(0, hidden_size)
        share = self._tp_group.shard(size)
        parts = [slice(start + share.start, start + share.stop) for start in range(0, num_parts * size, size)]
        for expert in range(num_experts):
            yield [up.shard(expert, rows, hidden) for rows in parts], down.shard(expert, hidden, parts[0])

    def _read_stacked(
        self, name: str, shape: tuple[int, int, int], is_transposed: bool
    ) -> FusedExperts | IntegerExperts:
        """`shape` is [num_experts, out_features, in_features], whichever way the model has the last two."""
        if name not in self._converted:
            return FusedExperts.read(self._reader, name, shape, is_transposed)
        weights = self._read(name, tuple(self._model.root.get_parameter(name).shape))
        return FusedExperts(weights.mT if is_transposed else weights)

    def _read(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOAT_DTYPES) -> Tensor:
        """Returns one of the model's tensors, converting the stored ones if transformers would."""
        if name not in self._converted:
            return self._reader.read(name, shape, dtypes)
        conversion, converted_shape = self._converted[name]
        if converted_shape != shape:
            raise StartupError(
                f"{self._loader.checkpoint.name} does not fit its config: "
                f"{next(iter(conversion.sources))} makes {name} with the shape {list(converted_shape)}, "
                f"but config.json implies {list(shape)}"
            )
        tensors = self._loader.checkpoint.tensors
        sources = {each: self._reader.read(each, tensors[each].shape) for each in conversion.sources}
        if self._reader.is_dry_run:
            return torch.zeros(()).expand(shape)
        return conversion.convert(self._model.root, sources.__getitem__)[name]

    def _convert_headers(self) -> dict[str, tuple[Conversion, tuple[int, ...]]]:
        """Returns the conversion and the shape of each tensor that is made from others, experts aside."""
        tensors = self._loader.checkpoint.tensors
        converted: dict[str, tuple[Conversion, tuple[int, ...]]] = {}
        for conversion in self._conversions.values():
            if conversion.stacks_experts:
                continue
            for name in conversion.sources:
                if name not in tensors or tensors[name].dtype not in FLOAT_DTYPES:
                    raise StartupError(
                        f"{name} is quantised, so it cannot be converted to {conversion.target}"
                    )
            try:
                results = conversion.convert(
                    self._model.root, lambda name: torch.empty(tensors[name].shape, device="meta")
                )
            except (RuntimeError, ValueError) as error:
                raise StartupError(
                    f"{', '.join(list(conversion.sources)[:3])} cannot make {conversion.target}: {error}"
                ) from None
            converted |= {name: (conversion, tuple(tensor.shape)) for name, tensor in results.items()}
        return converted
