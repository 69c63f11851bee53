"""Per-layer embeddings (PLE), by which Gemma 4's small sizes give every layer an input of its own.

A token's input to a layer mixes its part of a row of a very large table with a projection of the token's
input embedding. The layer's output gates that input, and the result is added to the hidden states.
"""

from dataclasses import dataclass

from torch import Tensor

from triptych.kernels.interface import Linear, Norm
from triptych.models.families.gemma4.text_config import text_config
from triptych.models.layers.forward_batch import Workspace
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.specs import PER_LAYER_TABLE_NAME, LanguageModelSpec

_MIX_SCALE = 2**-0.5
"""The factor on the sum of the table's row and the projection."""


@dataclass(frozen=True)
class _LayerWeights:
    gate: Linear
    projection: Linear
    norm: Norm


class PerLayerEmbeddings:
    """The per-layer inputs of a step. The first rank has the table, and every rank all the small weights."""

    def __init__(self, loader: WeightLoader, spec: LanguageModelSpec, max_tokens: int) -> None:
        config = text_config(loader.checkpoint)
        eps = config["rms_norm_eps"]
        hidden_size = spec.hidden_size
        size = spec.per_layer_input_size
        width = len(spec.layers) * size
        self._kernels = loader.kernels
        self._size = int(size)
        self._pad_token_id = int(config["pad_token_id"])
        self._table_scale = size**0.5 * _MIX_SCALE
        self.inputs = loader.kernels.allocate_activations(max_tokens, int(width))
        """[max_tokens, num_layers * size] The table's rows, to which a forward pass adds the projection."""

        if loader.tp_group.is_first_rank:
            shape = (config["vocab_size_per_layer_input"], width)
            # On a CPU the table stays mapped from its file, so only the rows in use take memory.
            load = loader.tensor if loader.kernels.device.type == "cpu" else loader.table
            self._table = load(f"{PER_LAYER_TABLE_NAME}.weight", *shape)

        self._projection = loader.linear({"per_layer_model_projection": width}, hidden_size)
        # The projection is divided by the root of the hidden size, which its norm undoes but for the epsilon.
        norm = loader.rms_norm("per_layer_projection_norm", size, eps * int(hidden_size))
        self._projection_norm = Norm(norm.weight * _MIX_SCALE, None, norm.eps)

        activation = get_activation(config["hidden_activation"])
        self._layers = []
        for index in range(len(spec.layers)):
            layer = loader.child(f"layers.{index}")
            weights = _LayerWeights(
                gate=layer.linear({"per_layer_input_gate": size}, hidden_size, activation),
                projection=layer.linear({"per_layer_projection": hidden_size}, size),
                norm=layer.rms_norm("post_per_layer_input_norm", hidden_size, eps),
            )
            self._layers.append(weights)

    def embed_tokens(self, token_ids: Tensor) -> None:
        """Fills `inputs` with the rows of a step's tokens."""
        rows = self.inputs[: len(token_ids)]
        rows.copy_(self._table.index_select(0, token_ids))
        rows.mul_(self._table_scale)

    def embed_media(self, token_indices: Tensor) -> None:
        """Gives the media tokens at these indices of a step the row of the padding token."""
        self.inputs[token_indices] = self._table[self._pad_token_id].to(self.inputs.dtype) * self._table_scale

    def add_projection(self, inputs_embeds: Tensor, workspace: Workspace) -> None:
        """Completes `inputs` from a step's [num_tokens, hidden_size] token and media embeddings."""
        inputs = self.inputs[: len(inputs_embeds)]
        projected = workspace.get("per_layer_projection", *inputs.shape)
        self._kernels.linear(inputs_embeds, self._projection, projected)
        self._kernels.norm(projected, self._projection_norm, inputs, add=True)

    def keep_tokens(self, indices: Tensor, workspace: Workspace) -> None:
        """Moves the inputs of the tokens at these indices of a step to the first rows of `inputs`."""
        rows = self.inputs[: len(indices)]
        selected = workspace.get("per_layer_projection", *rows.shape)
        self._kernels.index_select(self.inputs, indices, selected)
        self._kernels.scale(selected, 1.0, rows)

    def add_to_layer_output(self, index: int, hidden_states: Tensor, workspace: Workspace) -> None:
        """Adds the gated input of the layer `index` to that layer's output."""
        kernels = self._kernels
        layer = self._layers[index]
        layer_input = self.inputs[: len(hidden_states)].narrow(1, index * self._size, self._size)
        gated = workspace.get("per_layer_gate", *layer_input.shape)
        output = workspace.get("sublayer_output", *hidden_states.shape)
        kernels.linear(hidden_states, layer.gate, gated)
        kernels.multiply(gated, layer_input, gated)
        kernels.linear(gated, layer.projection, output)
        kernels.norm(output, layer.norm, hidden_states, add=True)
