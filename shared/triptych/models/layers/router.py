"""The router of a mixture of experts, which chooses each token's experts and their weights."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import MoESpec

_RENORMALIZATION_EPS = 1e-20
"""Keeps the weights finite if all of a token's sigmoids underflow."""


class Router:
    """Top-k routing as `RouterSpec` describes it. Every tensor-parallel rank has the whole router."""

    def __init__(self, loader: WeightLoader, spec: MoESpec, hidden_size: int) -> None:
        self._spec = spec.router
        self._top_k = int(spec.top_k)
        self.gate = loader.unquantized.linear({spec.router.name: spec.num_experts}, hidden_size)
        self._correction_bias: Tensor | None = None
        if spec.router.has_correction_bias:
            bias = loader.tensor(f"{spec.router.name}.e_score_correction_bias", spec.num_experts)
            # Biases are large beside their differences, which 16 bits would lose.
            self._correction_bias = bias.to(loader.kernels.device, torch.float32, copy=True)
        self._expert_scales: Tensor | None = None
        if spec.router.expert_scale_name:
            self._expert_scales = loader.parameter(spec.router.expert_scale_name, spec.num_experts)

    def select_experts(self, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [num_tokens, top_k] float32 weights and expert ids for [num_tokens, num_experts] logits."""
        spec = self._spec
        logits = router_logits.float()
        scores = _sigmoid(logits) if spec.scoring_func == "sigmoid" else logits.softmax(dim=1)
        choice_scores = scores if self._correction_bias is None else scores + self._correction_bias
        if spec.topk_groups < spec.num_groups:
            choice_scores = self._keep_best_groups(choice_scores)
        topk_ids = choice_scores.topk(self._top_k).indices
        topk_weights = scores.gather(1, topk_ids)
        if spec.renormalize:
            topk_weights /= topk_weights.sum(dim=1, keepdim=True) + _RENORMALIZATION_EPS
        if self._expert_scales is not None:
            topk_weights *= self._expert_scales[topk_ids]
        return topk_weights * spec.routed_scaling_factor, topk_ids

    def _keep_best_groups(self, scores: Tensor) -> Tensor:
        """Returns [num_tokens, num_experts] scores with -inf outside each token's best groups."""
        spec = self._spec
        grouped: Tensor = scores.unflatten(1, (int(spec.num_groups), -1))
        num_counted = min(2 if spec.has_correction_bias else 1, grouped.shape[2])
        group_scores = grouped.topk(num_counted).values.sum(dim=2)
        best_groups = group_scores.topk(int(spec.topk_groups)).indices
        mask = torch.full_like(group_scores, -math.inf).scatter_(1, best_groups, 0)
        return (grouped + mask[:, :, None]).flatten(1)


def _sigmoid(x: Tensor) -> Tensor:
    """Returns the sigmoid of each element, as the softmax of it and 0.

    On a CPU, torch.sigmoid rounds a tensor's last elements differently, so its bits depend on the batch.
    """
    return functional.pad(x[..., None], (0, 1)).softmax(dim=-1)[..., 0]
