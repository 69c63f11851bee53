"""The dense feed-forward layer."""

from torch import Tensor

from triptych.models.layers.forward_batch import Workspace
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.specs import MLPSpec


class MLP:
    """Two linear layers with an activation between them. A gate is fused into `up_proj`."""

    def __init__(self, loader: WeightLoader, spec: MLPSpec, hidden_size: int) -> None:
        self._kernels = loader.kernels
        activation = get_activation(spec.activation, gated=bool(spec.gate_name))
        if spec.gate_name == spec.up_name:
            self.up_proj = loader.fused_gate_up(spec.up_name, spec.intermediate_size, hidden_size, activation)
        else:
            names = [spec.gate_name, spec.up_name] if spec.gate_name else [spec.up_name]
            widths = dict.fromkeys(names, spec.intermediate_size)
            self.up_proj = loader.linear(widths, hidden_size, activation, parallel="column")
        self.down_proj = loader.linear({spec.down_name: hidden_size}, spec.intermediate_size, parallel="row")

    def forward(self, x: Tensor, workspace: Workspace, out: Tensor, add: bool) -> None:
        """Writes the output for normalized [num_tokens, hidden_size] `x` to `out`, or with `add` adds it."""
        intermediate = workspace.get("intermediate", len(x), self.up_proj.out_features)
        self._kernels.linear(x, self.up_proj, intermediate)
        self._kernels.linear(intermediate, self.down_proj, out, add=add)
