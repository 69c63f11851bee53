"""A mixture of experts. Each expert runs once a step, on all the rows that chose it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.kernels.interface import Kernels, Linear
from triptych.models.layers.workspace import Workspace
from triptych.models.text_config import ExpertsConfig


@dataclass(frozen=True)
class Experts:
    config: ExpertsConfig
    router: Linear
    ups: Sequence[Linear]
    downs: Sequence[Linear]

    def add_to(self, kernels: Kernels, x: Tensor, hidden: Tensor, work: Workspace) -> None:
        kernels.linear(x, self.router, logits := work.take("router", len(x), len(self.ups)))
        kernels.call_eagerly(lambda: self._mix(kernels, x, logits, hidden))

    def _mix(self, kernels: Kernels, x: Tensor, logits: Tensor, hidden: Tensor) -> None:
        shares, chosen = logits.float().softmax(dim=1).topk(self.config.chosen)
        if self.config.renormalises:
            shares /= shares.sum(dim=1, keepdim=True)
        order, picks = chosen.flatten().argsort(stable=True), chosen.flatten()
        # bincount would wait for a GPU.
        counts = picks.new_zeros(len(self.ups)).scatter_add_(0, picks, torch.ones_like(picks))
        grouped, middle = x[order // chosen.shape[1]], x.new_empty(len(order), self.ups[0].out_features)
        kernels.grouped_linear(grouped, self.ups, counts, middle)
        kernels.grouped_linear(middle, self.downs, counts, grouped)
        grouped *= self.config.scale * shares.flatten()[order, None]
        # One choice at a time, so that a row's sum has one order in any batch.
        for results in grouped[order.argsort()].view(*chosen.shape, -1).unbind(1):
            torch.add(hidden, results, out=hidden)
