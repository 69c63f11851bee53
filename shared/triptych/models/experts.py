"""A mixture of experts. Each expert runs once a step, on all the rows that chose it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.kernels.interface import Kernels, Linear
from triptych.models.text_config import ExpertsConfig
from triptych.models.workspace import Workspace


@dataclass(frozen=True)
class Experts:
    config: ExpertsConfig
    router: Linear
    ups: list[Linear]
    downs: list[Linear]

    def add_to(self, kernels: Kernels, x: Tensor, hidden: Tensor, work: Workspace) -> None:
        kernels.linear(x, self.router, logits := work.take("router", len(x), len(self.ups)))
        kernels.call(lambda: self._mix(kernels, x, logits, hidden))

    def _mix(self, kernels: Kernels, x: Tensor, logits: Tensor, hidden: Tensor) -> None:
        shares, chosen = logits.float().softmax(dim=1).topk(self.config.chosen)
        if self.config.renormalises:
            shares /= shares.sum(dim=1, keepdim=True)
        order, counts = chosen.flatten().argsort(stable=True), chosen.flatten().bincount().tolist()
        rows = order // chosen.shape[1]
        grouped, middle = x[rows], x.new_empty(len(rows), self.ups[0].outputs)
        groups = zip(
            grouped.split_with_sizes(counts),
            middle.split_with_sizes(counts),
            self.ups,
            self.downs,
            strict=False,
        )
        for own, activated, up, down in groups:
            if len(own):
                kernels.linear(own, up, activated)
                kernels.linear(activated, down, own)
        grouped *= self.config.scale * shares.flatten()[order, None]
        # One choice at a time, so that a row's sum has one order in any batch.
        for results in grouped[order.argsort()].view(*chosen.shape, -1).unbind(1):
            torch.add(hidden, results, out=hidden)
