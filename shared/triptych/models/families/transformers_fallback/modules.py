"""Our modules that take the place of transformers', and the walk that swaps them in and fills the rest."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from triptych.kernels.interface import Kernels, Linear
from triptych.models.families.transformers_fallback.model import Model
from triptych.models.layers.loader import Parallelism
from triptych.models.layers.tensor_parallel import TensorParallelGroup

_PARALLELISM: dict[str, Parallelism] = {"colwise": "column", "rowwise": "row"}
"""The styles of a `tp_plan` that divide a layer. With any other, every rank has the whole layer."""
_ACTIVATION_CLASSES: tuple[Any, ...] = tuple(
    {each[0] if isinstance(each, tuple) else each for each in ACT2CLS.values()}
)
_PLAIN_LINEAR_SUBCLASSES = ("FalconLinear",)
_VECTOR_MULTIPLE = 64
"""A multiple of the number of elements that torch's vectorized CPU loops take at a time."""


class ModuleSource(Protocol):
    """Supplies a model's weights: a checkpoint's, or stubs for a dry run. Names are the model's own."""

    device: torch.device
    dtype: torch.dtype
    tp_size: int

    def linear(self, name: str, module: nn.Module, parallel: Parallelism) -> Callable[[Tensor], Tensor]:
        """Returns the function that computes this rank's part of a linear layer."""

    def experts(self, name: str, module: nn.Module) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Returns the function from hidden states, top-k expert ids and their weights to the experts' sum."""

    def embedding(self, name: str, module: nn.Embedding) -> Callable[[Tensor], Tensor]:
        """Returns the function that looks ids up in an embedding table, which stays as it is stored."""

    def tensor(self, name: str, like: Tensor) -> Tensor:
        """Returns any other parameter or buffer."""


def materialize(model: Model, source: ModuleSource, is_wanted: Callable[[str], bool]) -> None:
    """Fills the modules and tensors whose names `is_wanted` accepts, and sets all other tensors to None."""
    stored_names = set(model.root.state_dict())
    for name, module in list(model.root.named_modules()):
        tensors: list[tuple[str, Tensor]] = list(module.named_buffers(recurse=False))
        if not (is_wanted(name) and _swap_layer(model, name, module, source)):
            tensors += module.named_parameters(recurse=False)
        for attribute, tensor in tensors:
            tensor_name = f"{name}.{attribute}".lstrip(".")
            value = None
            if is_wanted(tensor_name):
                is_stored = tensor_name in stored_names
                value = source.tensor(tensor_name, tensor) if is_stored else tensor.to(source.device)
            _set_tensor(module, attribute, value)


def is_linear(module: nn.Module) -> bool:
    """Whether a module computes a linear layer and nothing else."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    return isinstance(module, nn.Linear) and type(module).__name__ in _PLAIN_LINEAR_SUBCLASSES


def is_experts(module: nn.Module) -> bool:
    """Whether a module holds all of a layer's experts, as transformers' experts interface describes them."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def linear_shape(module: Any) -> tuple[int, int]:
    """Returns the (out_features, in_features) of an `nn.Linear` or of GPT-2's transposed `Conv1D`."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return module.out_features, module.in_features


def _swap_layer(model: Model, name: str, module: Any, source: ModuleSource) -> bool:
    """Gives a module our `forward` in place of its parameters, if we compute its kind. Says if it did."""
    if is_linear(module):
        module.forward = source.linear(name, module, parallelism(model, name, source.tp_size))
    elif is_experts(module):
        module.forward = source.experts(name, module)
    elif isinstance(module, nn.Embedding) and model.is_in_decoder(name):
        module.look_up = source.embedding(name, module)  # type: ignore[assignment]
        # A subclass that scales or norms its embeddings keeps doing so, around our lookup.
        subclass = () if type(module) is nn.Embedding else (type(module),)
        module.__class__ = type(type(module).__name__, (*subclass, _StoredEmbedding), {})
    else:
        if isinstance(module, _ACTIVATION_CLASSES) and source.device.type == "cpu":
            module.forward = _on_whole_vectors(module.forward)
        return False
    # Models read a weight's dtype and device. One that reads its values fails, and so is refused.
    for attribute, _ in list(module.named_parameters(recurse=False)):
        _set_tensor(module, attribute, torch.empty(0, dtype=source.dtype, device=source.device))
    return True


def _set_tensor(module: nn.Module, attribute: str, value: Tensor | None) -> None:
    # Wrapping a tensor in nn.Parameter would lose its subclass's attributes.
    tensors: dict[str, Any] = module._parameters if attribute in module._parameters else module._buffers
    tensors[attribute] = value


def parallelism(model: Model, name: str, tp_size: int) -> Parallelism:
    """Returns how the model's `tp_plan` divides a linear layer."""
    if tp_size == 1 or not model.is_in_decoder(name):
        return None
    return _PARALLELISM.get(model.root.tp_plan.get(re.sub(r"\.\d+\.", ".*.", name)))


def _on_whole_vectors(activation: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    """Pads an activation function's rows, so that a token's bits do not depend on its place in the batch.

    torch computes the elements after a tensor's last whole vector with other code, which rounds differently.
    """

    def forward(x: Tensor) -> Tensor:
        width = x.shape[-1]
        if width % _VECTOR_MULTIPLE == 0:
            return activation(x)
        return activation(functional.pad(x, (0, -width % _VECTOR_MULTIPLE)))[..., :width].contiguous()

    return forward


class _StoredEmbedding(nn.Embedding):
    """An embedding whose rows come from `look_up`, and are returned in the model's dtype."""

    look_up: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input).to(self.weight.dtype)


class PackedLinear:
    """A linear layer on the kernels. With `tp_group`, its output is summed over the ranks."""

    def __init__(self, kernels: Kernels, layer: Linear, tp_group: TensorParallelGroup | None = None) -> None:
        self.layer = layer
        self._kernels = kernels
        self._tp_group = tp_group

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._kernels.dtype).contiguous()
        out = rows.new_empty(len(rows), int(self.layer.out_features))
        self._kernels.linear(rows, self.layer, out)
        if self._tp_group:
            self._tp_group.all_reduce(out)
        return out.view(*x.shape[:-1], out.shape[1])

    def look_up(self, ids: Tensor) -> Tensor:
        """Returns rows of the weight, so that a tied head is the only copy of the embeddings."""
        out = ids.new_empty(ids.numel(), int(self.layer.in_features), dtype=self._kernels.dtype)
        self._kernels.embedding(ids.flatten().contiguous(), self.layer, out)
        return out.view(*ids.shape, out.shape[1])


class RouterWeight(Tensor):
    """A small matrix that `functional.linear` multiplies on the kernels, whose sums ignore the batch.

    Routers hold a bare parameter instead of an `nn.Linear`. To every other operation it is a plain tensor.
    """

    linear: PackedLinear

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and isinstance(args[1], cls):
            output = args[1].linear(args[0])
            bias = args[2] if len(args) > 2 else None
            return output if bias is None else output + bias
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class PackedExperts:
    """A layer's experts as two grouped GEMMs, with the model's own activation function between them."""

    def __init__(
        self,
        kernels: Kernels,
        up_projs: Sequence[Linear],
        activation: Callable[[Tensor], Tensor],
        down_projs: Sequence[Linear],
        tp_group: TensorParallelGroup,
    ) -> None:
        self._kernels = kernels
        self._up_projs = kernels.group_experts(up_projs)
        self._activation = activation
        self._down_projs = kernels.group_experts(down_projs)
        self._tp_group = tp_group

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        num_tokens, top_k = top_k_index.shape
        expert_ids = top_k_index.flatten()
        order = expert_ids.argsort(stable=True)
        counts = expert_ids.new_zeros(len(self._up_projs)).scatter_add_(
            0, expert_ids, torch.ones_like(expert_ids)
        )

        intermediate = self._activation(self._multiply(hidden_states[order // top_k], self._up_projs, counts))
        outputs = self._multiply(intermediate.contiguous(), self._down_projs, counts)
        outputs = outputs[order.argsort()].view(num_tokens, top_k, -1) * top_k_weights[..., None]
        # Summed one at a time, so that the order is the same in any batch.
        first, *others = outputs.unbind(dim=1)
        total = sum(others, first).to(hidden_states.dtype).contiguous()
        if self._tp_group.size > 1:
            self._tp_group.all_reduce(total)
        return total

    def _multiply(self, x: Tensor, layers: Sequence[Linear], counts: Tensor) -> Tensor:
        out = x.new_empty(len(x), int(layers[0].out_features))
        self._kernels.grouped_linear(x, layers, counts, out)
        return out
