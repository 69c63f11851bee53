"""Maps a checkpoint's tensor names to the model's, by the renamings and conversions that transformers has."""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    dot_natural_key,
)

from triptych.checkpoints.safetensors_header import StoredTensor

_MAX_SUFFIX_PARTS = 3
"""The most parts that follow a quantized layer's name, as in ".weight.quant_state.bitsandbytes__nf4"."""


@dataclass
class Conversion:
    """Stored tensors that transformers fuses, splits or permutes into one or more of the model's."""

    target: str
    """The name of the first tensor that it makes."""
    converter: WeightConverter
    sources: dict[str, str] = field(default_factory=dict)
    """The converter's pattern for each stored tensor, by the tensor's name after renaming."""

    @property
    def stacks_experts(self) -> bool:
        """Whether it only stacks one matrix of each expert, and perhaps joins the gate and up projections."""
        kinds = [type(operation) for operation in self.converter.operations]
        return kinds in ([MergeModulelist], [MergeModulelist, Concatenate])

    def expert_layers(self, expert: int) -> list[str]:
        """Returns the names of one expert's linear layers in the order of stacking, stored or not."""
        example = next(iter(self.sources))
        parent = re.sub(r"\.\d+\.[^.]+\.weight$", "", example)
        leaves = [re.findall(r"\w+", pattern)[-2] for pattern in self.converter.source_patterns]
        return [f"{parent}.{expert}.{leaf}" for leaf in leaves]

    def convert(self, root: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Returns the model's tensors by name. `read` returns a stored one."""
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.target, name, pattern, functools.partial(read, name))  # type: ignore[arg-type]
        tensors = converter.convert(self.target, model=root, config=root.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in tensors.items()}


class TensorNames:
    """The rules for one model's names. It keeps no reference to the model."""

    def __init__(self, root: Any) -> None:
        transforms = get_model_conversion_mapping(root)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._base_prefix = f"{root.base_model_prefix}."
        self._model_names = set(root.state_dict())

    def rename(self, stored_name: str) -> str:
        """Returns a tensor's name in the model. One that is converted keeps its own ending."""
        if resolved := self._resolve(stored_name):
            return resolved[0]
        # A quantized layer's tensors go wherever its weight would.
        for num_parts in range(1, _MAX_SUFFIX_PARTS + 1):
            layer = stored_name.rsplit(".", num_parts)[0]
            if resolved := self._resolve(f"{layer}.weight"):
                return resolved[0].removesuffix(".weight") + stored_name.removeprefix(layer)
        return apply_renamings(stored_name, self._renamings)

    def conversions(self, tensors: Mapping[str, StoredTensor]) -> dict[str, Conversion]:
        """Returns the conversions that a checkpoint needs, by their targets."""
        by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        conversions: dict[str, Conversion] = {}
        if not by_pattern:
            return conversions
        for stored_name in sorted((tensor.name for tensor in tensors.values()), key=dot_natural_key):
            layer = stored_name.rpartition(".")[0]
            name, target, pattern = (
                self._resolve(stored_name) or self._resolve(f"{layer}.weight") or ("", "", None)
            )
            if pattern:
                conversions.setdefault(target, Conversion(target, by_pattern[pattern])).sources[name] = (
                    pattern
                )
        return conversions

    def _resolve(self, stored_name: str) -> tuple[str, str, str | None] | None:
        """Returns the new name, the model's tensor that it becomes, and any converter's pattern."""
        renamed = apply_renamings(stored_name, self._renamings)
        converted, pattern = apply_converters(renamed, self._converters)
        prefix = self._base_prefix
        for name, target, matched in ((renamed, converted, pattern), (stored_name, stored_name, None)):
            if target.startswith(prefix) and target.removeprefix(prefix) in self._model_names:
                return name.removeprefix(prefix), target.removeprefix(prefix), matched
            if prefix + target in self._model_names:
                return prefix + name, prefix + target, matched
            if target in self._model_names:
                return name, target, matched
        return None
