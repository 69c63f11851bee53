"""The router of a mixture of experts, which chooses each token's experts and their weights."""

import torch
from torch import Tensor

from triptych.kernels.interface import ExpertAssignment, Routing
from triptych.models.layers.forward_batch import Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import MoESpec


class Router:
    """Top-k routing as `RouterSpec` describes it. Every tensor-parallel rank has the whole router."""

    def __init__(self, loader: WeightLoader, spec: MoESpec, hidden_size: int) -> None:
        router = spec.router
        device = loader.kernels.device
        self._kernels = loader.kernels
        self._top_k = int(spec.top_k)
        self._gate = loader.unquantized.linear({router.name: spec.num_experts}, hidden_size)
        self._tokens_per_expert = torch.zeros(spec.num_experts, dtype=torch.int64, device=device)

        correction_bias = None
        if router.has_correction_bias:
            bias = loader.tensor(f"{router.name}.e_score_correction_bias", spec.num_experts)
            # Biases are large beside their differences, which 16 bits would lose.
            correction_bias = bias.to(device, torch.float32, copy=True)
        expert_scales = torch.full((spec.num_experts,), router.routed_scaling_factor, dtype=torch.float32)
        if router.expert_scale_name:
            expert_scales *= loader.tensor(router.expert_scale_name, spec.num_experts)
        self._routing = Routing(
            is_sigmoid=router.scoring_func == "sigmoid",
            num_groups=int(router.num_groups),
            topk_groups=int(router.topk_groups),
            renormalize=router.renormalize,
            correction_bias=correction_bias,
            expert_scales=expert_scales.to(device),
        )

    def forward(self, x: Tensor, workspace: Workspace) -> ExpertAssignment:
        """Routes [num_tokens, hidden_size] hidden states. The result lies in the workspace."""
        router_logits = workspace.get("router_logits", len(x), self._gate.out_features)
        self._kernels.linear(x, self._gate, router_logits)
        return self.select_experts(router_logits, workspace)

    def select_experts(self, router_logits: Tensor, workspace: Workspace) -> ExpertAssignment:
        """The second half of `forward`, from [num_tokens, num_experts] logits."""

        def array(name: str, dtype: torch.dtype = torch.int64) -> Tensor:
            return workspace.get_array(name, len(router_logits), self._top_k, dtype, self._kernels.device)

        assignment = ExpertAssignment(
            topk_ids=array("topk_ids"),
            topk_weights=array("topk_weights", torch.float32),
            topk_rows=array("topk_rows"),
            token_indices=array("token_indices").view(-1),
            tokens_per_expert=self._tokens_per_expert,
        )
        self._kernels.select_experts(router_logits, self._routing, assignment)
        return assignment
