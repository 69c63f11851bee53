"""Mixtures of experts. Each expert runs once a step, on all the tokens that were routed to it.

Every tensor-parallel rank has a slice of every expert, so its output is a partial sum, as an MLP's is.
"""

from dataclasses import replace

from torch import Tensor

from triptych.checkpoints.fused_experts import FusedExperts, are_transposed
from triptych.kernels.interface import Linear, Norm
from triptych.models.layers.forward_batch import Workspace
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.layers.mlp import MLP
from triptych.models.layers.router import Router
from triptych.models.specs import MLPSpec, MoESpec, ParallelMoESpec, RouterSpec


class MoE:
    """Routed experts and their router, beside any shared experts."""

    def __init__(self, loader: WeightLoader, spec: MoESpec, hidden_size: int) -> None:
        self._kernels = loader.kernels
        self._top_k = int(spec.top_k)
        self._shared_experts = MLP(loader, spec.shared_experts, hidden_size) if spec.shared_experts else None
        self._shared_gate = None
        if spec.shared_gate_name:
            # A gated expert is a mixture of one, with sigmoid scores.
            gate_spec = replace(
                spec, num_experts=1, top_k=1, router=RouterSpec(spec.shared_gate_name, "sigmoid")
            )
            self._shared_gate = Router(loader, gate_spec, hidden_size)
        self._router = Router(loader, spec, hidden_size)
        experts = loader.child(spec.name)
        is_fused = any(experts.has(name) or experts.has(f"{name}_packed") for name in spec.fused_names)
        load_experts = _load_fused_experts if is_fused else _load_separate_experts
        up_projs, down_projs = load_experts(experts, spec, hidden_size)
        self._up_projs = loader.kernels.group_experts(up_projs)
        self._down_projs = loader.kernels.group_experts(down_projs)

    def forward(
        self, x: Tensor, workspace: Workspace, out: Tensor, add: bool, router_input: Tensor | None = None
    ) -> None:
        """Works as `MLP.forward` does. The router sees `router_input`, or else `x`."""
        kernels = self._kernels
        num_tokens, hidden_size = x.shape
        if self._shared_experts and self._shared_gate:
            shared_output = workspace.get("shared_output", num_tokens, hidden_size)
            self._shared_experts.forward(x, workspace, shared_output, add=False)
            kernels.sum_experts(shared_output, self._shared_gate.forward(x, workspace), out, add=add)
        elif self._shared_experts:
            self._shared_experts.forward(x, workspace, out, add)

        assignment = self._router.forward(x if router_input is None else router_input, workspace)
        rows = workspace.get_rows("expert_rows", num_tokens, self._top_k, hidden_size)
        width = self._up_projs[0].out_features
        intermediate = workspace.get_rows("expert_intermediate", num_tokens, self._top_k, width)
        kernels.index_select(x, assignment.token_indices, rows)
        kernels.grouped_linear(rows, self._up_projs, assignment.tokens_per_expert, intermediate)
        kernels.grouped_linear(intermediate, self._down_projs, assignment.tokens_per_expert, rows)
        kernels.sum_experts(rows, assignment, out, add=add or self._shared_experts is not None)


class ParallelMoE:
    """Gemma 4's feed-forward part: a dense MLP and a mixture of experts, each with norms of its own."""

    def __init__(self, loader: WeightLoader, spec: ParallelMoESpec, hidden_size: int) -> None:
        self._kernels = loader.kernels
        self._tp_group = loader.tp_group
        self._mlp = MLP(loader, spec.mlp, hidden_size)
        self._mlp_output_norm = loader.norm(spec.mlp_output_norm, hidden_size)
        self._moe = MoE(loader, spec.moe, hidden_size)
        self._moe_input_norm = loader.norm(spec.moe_input_norm, hidden_size)
        self._moe_output_norm = loader.norm(spec.moe_output_norm, hidden_size)
        router_scale = loader.parameter(spec.router_scale_name, hidden_size) * int(hidden_size) ** -0.5
        self._router_norm = Norm(router_scale, None, spec.moe_input_norm.eps)

    def forward(self, hidden_states: Tensor, normed: Tensor, workspace: Workspace) -> Tensor:
        """Returns the whole output, summed over the ranks. `normed`, the MLP's input, is overwritten."""
        output = workspace.get("sublayer_output", *normed.shape)
        self._mlp.forward(normed, workspace, output, add=False)
        self._tp_group.launch_all_reduce(self._kernels, output)
        self._kernels.norm(output, self._mlp_output_norm, output)

        router_input = workspace.get("router_input", *normed.shape)
        moe_output = workspace.get("moe_output", *normed.shape)
        self._kernels.norm(hidden_states, self._router_norm, router_input)
        self._kernels.norm(hidden_states, self._moe_input_norm, normed)
        self._moe.forward(normed, workspace, moe_output, add=False, router_input=router_input)
        self._tp_group.launch_all_reduce(self._kernels, moe_output)
        self._kernels.norm(moe_output, self._moe_output_norm, output, add=True)
        return output


def _load_separate_experts(
    loader: WeightLoader, spec: MoESpec, hidden_size: int
) -> tuple[list[Linear], list[Linear]]:
    """Returns the up and down projections of experts that are stored as one module each."""
    experts = [
        MLP(loader, MLPSpec.gated(str(index), spec.intermediate_size, spec.activation), hidden_size)
        for index in range(spec.num_experts)
    ]
    return [expert.up_proj for expert in experts], [expert.down_proj for expert in experts]


def _load_fused_experts(
    loader: WeightLoader, spec: MoESpec, hidden_size: int
) -> tuple[list[Linear], list[Linear]]:
    """Returns the up and down projections of experts that are stored as two 3-D tensors."""
    reader = loader.reader
    size = spec.intermediate_size
    gate_up_name, down_name = (loader.prefix + name for name in spec.fused_names)
    is_transposed = are_transposed(reader, gate_up_name, down_name, hidden_size)
    gate_up = FusedExperts.read(
        reader, gate_up_name, (spec.num_experts, 2 * size, hidden_size), is_transposed
    )
    down = FusedExperts.read(reader, down_name, (spec.num_experts, hidden_size, size), is_transposed)

    activation = get_activation(spec.activation, gated=True)
    hidden = slice(0, int(hidden_size))
    gate_rows = loader.tp_group.shard(size)
    up_rows = slice(int(size) + gate_rows.start, int(size) + gate_rows.stop)
    up_projs = []
    down_projs = []
    for expert in range(spec.num_experts):
        halves = [gate_up.shard(expert, rows, hidden) for rows in (gate_rows, up_rows)]
        up_projs.append(loader.pack(halves, None, activation))
        down_projs.append(loader.pack([down.shard(expert, hidden, gate_rows)]))
    return up_projs, down_projs
