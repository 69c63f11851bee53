"""Feed-forward layers: a dense MLP and a mixture of experts.

Each `forward` takes normalized hidden states `x`, [num_tokens, hidden_size], and writes its output to `out`,
or adds it there if `add` is set.
"""

import torch
from torch import Tensor

from triptych.kernels.interface import Activation, Linear
from triptych.models.layers.forward_batch import Workspace
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.layers.router import Router
from triptych.models.specs import MLPSpec, MoESpec


class MLP:
    """Two linear layers with an activation between them. A gate is fused into `up_proj`."""

    def __init__(self, loader: WeightLoader, spec: MLPSpec, hidden_size: int) -> None:
        self._kernels = loader.kernels
        names = [spec.gate_name, spec.up_name] if spec.gate_name else [spec.up_name]
        activation = get_activation(spec.activation, gated=bool(spec.gate_name))
        if spec.gate_name == spec.up_name:
            self.up_proj = loader.fused_gate_up(spec.up_name, spec.intermediate_size, hidden_size, activation)
        else:
            widths = dict.fromkeys(names, spec.intermediate_size)
            self.up_proj = loader.linear(widths, hidden_size, activation, parallel="column")
        self.down_proj = loader.linear({spec.down_name: hidden_size}, spec.intermediate_size, parallel="row")

    def forward(self, x: Tensor, workspace: Workspace, out: Tensor, add: bool) -> None:
        intermediate = workspace.get("intermediate", len(x), self.up_proj.out_features)
        self._kernels.linear(x, self.up_proj, intermediate)
        self._kernels.linear(intermediate, self.down_proj, out, add=add)


class MoE:
    """A mixture of experts. Each expert runs once a step, on all the tokens that were routed to it."""

    def __init__(self, loader: WeightLoader, spec: MoESpec, hidden_size: int) -> None:
        self._kernels = loader.kernels
        self._spec = spec
        self._shared_experts = MLP(loader, spec.shared_experts, hidden_size)
        self._router = Router(loader, spec, hidden_size)
        load_experts = _load_fused_experts if spec.has_fused_weights else _load_separate_experts
        up_projs, down_projs = load_experts(loader.child("mlp.experts"), spec, hidden_size)
        self._up_projs = loader.kernels.group_experts(up_projs)
        self._down_projs = loader.kernels.group_experts(down_projs)

    def forward(self, x: Tensor, workspace: Workspace, out: Tensor, add: bool) -> None:
        self._shared_experts.forward(x, workspace, out, add)
        router_logits = workspace.get("router_logits", len(x), self._spec.num_experts)
        self._kernels.linear(x, self._router.gate, router_logits)
        self._kernels.call_eagerly(lambda: self._add_routed_experts(x, router_logits, out))

    def _add_routed_experts(self, x: Tensor, router_logits: Tensor, out: Tensor) -> None:
        """Sorts the tokens by expert, runs the experts, and adds their weighted outputs to `out`."""
        spec = self._spec
        topk_weights, topk_ids = self._router.select_experts(router_logits)
        expert_ids = topk_ids.flatten()
        order = expert_ids.argsort(stable=True)
        # bincount would wait for a GPU.
        tokens_per_expert = expert_ids.new_zeros(int(spec.num_experts))
        tokens_per_expert.scatter_add_(0, expert_ids, torch.ones_like(expert_ids))

        sorted_states = x[order // int(spec.top_k)]
        intermediate = x.new_empty(len(order), self._up_projs[0].out_features)
        self._kernels.grouped_linear(sorted_states, self._up_projs, tokens_per_expert, intermediate)
        self._kernels.grouped_linear(intermediate, self._down_projs, tokens_per_expert, sorted_states)
        sorted_states *= topk_weights.flatten()[order, None]

        expert_outputs = sorted_states[order.argsort()].view(*topk_ids.shape, -1)
        # One of the top k at a time, so that a token's sum has the same order in any batch.
        for expert_output in expert_outputs.unbind(dim=1):
            torch.add(out, expert_output, out=out)


def _load_separate_experts(
    loader: WeightLoader, spec: MoESpec, hidden_size: int
) -> tuple[list[Linear], list[Linear]]:
    """Returns the up and down projections of experts that are stored as one module each."""
    experts = [
        MLP(loader, MLPSpec.gated(str(index), spec.intermediate_size), hidden_size)
        for index in range(spec.num_experts)
    ]
    return [expert.up_proj for expert in experts], [expert.down_proj for expert in experts]


def _load_fused_experts(
    loader: WeightLoader, spec: MoESpec, hidden_size: int
) -> tuple[list[Linear], list[Linear]]:
    """Returns the up and down projections from two tensors of [num_experts, in_features, out_features]."""
    shard = loader.tp_group.shard(spec.intermediate_size)
    up_projs = []
    for weight in loader.tensor("fc1.weight", spec.num_experts, hidden_size, 2 * spec.intermediate_size):
        gate, up = weight.T.chunk(2)
        up_projs.append(loader.pack([gate[shard], up[shard]], None, Activation.SWIGLU))
    down_weights = loader.tensor("fc2.weight", spec.num_experts, spec.intermediate_size, hidden_size)
    down_projs = [loader.pack([weight[shard].T]) for weight in down_weights]
    return up_projs, down_projs
