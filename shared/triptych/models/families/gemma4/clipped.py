"""The linear layers of Gemma 4's towers, whose inputs and outputs may be clipped to calibrated ranges."""

import torch
from torch import Tensor

from triptych.models.layers.loader import WeightLoader


class ClippedLinear:
    """The module `name`, which holds a `linear` layer and, if `is_clipped`, four scalar bounds."""

    def __init__(
        self,
        loader: WeightLoader,
        name: str,
        out_features: int,
        in_features: int,
        is_clipped: bool,
        output_order: Tensor | None = None,
    ) -> None:
        """`output_order` lists the stored outputs in the order in which the layer is to give them."""
        loader = loader.child(name)
        self._kernels = loader.kernels
        weight = loader.weight("linear", out_features, in_features)
        if output_order is not None and not loader.reader.is_dry_run:
            weight = weight[output_order]
        self._linear = loader.pack([weight])
        self.out_features = int(out_features)
        self._input_range = _load_range(loader, "input") if is_clipped else None
        self._output_range = _load_range(loader, "output") if is_clipped else None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Returns the output for [num_tokens, in_features] `x`, in `out` if given. It cannot be captured."""
        if out is None:
            out = x.new_empty(len(x), self.out_features)
        if self._input_range:
            clipped = torch.empty_like(x)
            self._kernels.clamp(x, *self._input_range, clipped)
            x = clipped
        self._kernels.linear(x, self._linear, out)
        if self._output_range:
            self._kernels.clamp(out, *self._output_range, out)
        return out


def _load_range(loader: WeightLoader, side: str) -> tuple[float, float]:
    return float(loader.tensor(f"{side}_min")), float(loader.tensor(f"{side}_max"))
