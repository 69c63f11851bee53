"""SigLIP over a tile's patches; then squares of neighbouring patches are joined and projected."""

import torch
from torch import Tensor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.kernels.interface import Activation, Kernels
from triptych.models import llama
from triptych.models.loader import Loader, activation_named
from triptych.models.stack import Layer, Shape
from triptych.models.tile_stack import TileStack

_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 1152,
    "image_size": 224,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 16,
    "num_hidden_layers": 12,
    "patch_size": 32,
}


class Idefics3Tower:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, max_rows: int) -> None:
        config = _DEFAULTS | checkpoint.config["vision_config"]
        hidden, heads, epsilon = (
            config["hidden_size"],
            config["num_attention_heads"],
            config["layer_norm_eps"],
        )
        shape = Shape(hidden, config["intermediate_size"], heads, heads, hidden // heads)
        self._kernels, self._patch = kernels, config["patch_size"]
        self._side, self._merge = (
            config["image_size"] // self._patch,
            checkpoint.config.get("scale_factor", 2),
        )
        self.tile_shape: tuple[int, ...] = (3, config["image_size"], config["image_size"])

        model = Loader(checkpoint, kernels).under("model")
        vision = model.under("vision_model")
        patches = vision.under("embeddings.patch_embedding")
        weight = patches.tensor("weight", hidden, 3, self._patch, self._patch)
        self._embedding = kernels.pack(weight.flatten(1), patches.tensor("bias", hidden))
        self._positions = vision.table("embeddings.position_embedding", self._side**2, hidden)[
            self._position_ids()
        ]
        activation = activation_named(config["hidden_act"])
        layers = [
            _layer(vision.under(f"encoder.layers.{index}"), shape, activation, epsilon)
            for index in range(config["num_hidden_layers"])
        ]
        final_norm = vision.layer_norm("post_layernorm", hidden, epsilon)
        self._stack = TileStack(kernels, shape, layers, final_norm, self._side**2, max_rows)
        self.max_tiles = self._stack.max_tiles
        width = llama.with_defaults(checkpoint.config["text_config"])["hidden_size"]
        self._projection = model.linear(
            {"connector.modality_projection.proj": width}, hidden * self._merge**2
        )

    def encode(self, tiles: Tensor) -> Tensor:
        count, edge = len(tiles), self._side * self._patch
        pixels = tiles.to(self._kernels.dtype)[:, :, :edge, :edge].permute(0, 2, 3, 1)
        patches = _squares(pixels, self._patch).permute(0, 1, 2, 5, 3, 4).reshape(-1, self._embedding.inputs)
        hidden = self._stack.start_from(self._positions, count)
        self._kernels.linear(patches, self._embedding, hidden, add=True)
        self._stack.run(count)
        grid = hidden.unflatten(0, (count, self._side, self._side))
        merged = _squares(grid, self._merge).reshape(-1, self._projection.inputs)
        out = merged.new_empty(len(merged), self._projection.outputs)
        self._kernels.linear(merged, self._projection, out)
        return out.view(count, -1, out.shape[1])

    def _position_ids(self) -> Tensor:
        # Not simply 0, 1, 2...: the model buckets float32 fractions, whose rounding shows at some sizes.
        step = 1 / self._side
        fractions = torch.arange(self._side).float() * (1.0 / torch.tensor(self._side))
        buckets = torch.bucketize(fractions, torch.arange(step, 1.0, step), right=True)
        return torch.flatten(buckets[:, None] * self._side + buckets)


def _squares(grid: Tensor, size: int) -> Tensor:
    """[n, height, width, channels] as [n, square's row, square's column, size, size, channels]."""
    count, height, width, channels = grid.shape
    return grid.view(count, height // size, size, width // size, size, channels).transpose(2, 3)


def _layer(layer: Loader, shape: Shape, activation: Activation, epsilon: float) -> Layer:
    hidden = shape.hidden
    return Layer(
        layer.layer_norm("layer_norm1", hidden, epsilon),
        layer.under("self_attn").linear({"q_proj": hidden, "k_proj": hidden, "v_proj": hidden}, hidden),
        layer.linear({"self_attn.out_proj": hidden}, hidden),
        layer.layer_norm("layer_norm2", hidden, epsilon),
        layer.linear({"mlp.fc1": shape.intermediate}, hidden, activation),
        layer.linear({"mlp.fc2": hidden}, shape.intermediate),
    )
