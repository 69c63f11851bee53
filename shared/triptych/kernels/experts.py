"""The routing operations of the kernel interface in plain torch, for any device."""

import math

import torch
from torch import Tensor

from triptych.kernels.interface import RENORMALIZATION_EPS, ExpertAssignment, Routing


class TorchExperts:
    """The routing methods of `Kernels`, which the reference and CUDA back ends inherit."""

    def select_experts(self, router_logits: Tensor, routing: Routing, out: ExpertAssignment) -> None:
        top_k = out.topk_ids.shape[1]
        logits = router_logits.float()
        scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(dim=1)
        choice_scores = scores if routing.correction_bias is None else scores + routing.correction_bias
        if routing.topk_groups < routing.num_groups:
            choice_scores = _keep_best_groups(choice_scores, routing)
        out.topk_ids.copy_(choice_scores.topk(top_k).indices)
        weights = scores.gather(1, out.topk_ids)
        if routing.renormalize:
            weights /= weights.sum(dim=1, keepdim=True) + RENORMALIZATION_EPS
        out.topk_weights.copy_(weights * routing.expert_scales[out.topk_ids])

        expert_ids = out.topk_ids.flatten()
        order = expert_ids.argsort(stable=True)
        out.token_indices.copy_(order // top_k)
        out.topk_rows.view(-1).copy_(order.argsort())
        # bincount would wait for a GPU.
        out.tokens_per_expert.zero_().scatter_add_(0, expert_ids, torch.ones_like(expert_ids))

    def sum_experts(
        self, rows: Tensor, assignment: ExpertAssignment, out: Tensor, *, add: bool = False
    ) -> None:
        weighted = rows[assignment.topk_rows]
        weighted *= assignment.topk_weights[:, :, None]
        total = weighted.sum(dim=1)
        out.copy_(out + total if add else total)


def _keep_best_groups(scores: Tensor, routing: Routing) -> Tensor:
    """Returns [num_tokens, num_experts] scores with -inf outside each token's best groups."""
    grouped: Tensor = scores.unflatten(1, (routing.num_groups, -1))
    num_counted = min(1 if routing.correction_bias is None else 2, grouped.shape[2])
    group_scores = grouped.topk(num_counted).values.sum(dim=2)
    best_groups = group_scores.topk(routing.topk_groups).indices
    mask = torch.full_like(group_scores, -math.inf).scatter_(1, best_groups, 0)
    return (grouped + mask[:, :, None]).flatten(1)
