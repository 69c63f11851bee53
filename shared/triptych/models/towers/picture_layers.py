"""The layers of picture towers, under the two sets of names that checkpoints give them."""

from collections.abc import Callable

import torch
from torch import Tensor

from triptych.kernels.interface import Activation, Kernels, Linear, Norm
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.towers.legacy import Attention, Layer, Shape, load_mlp

SIGLIP_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 1152,
    "image_size": 224,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 16,
    "num_hidden_layers": 12,
    "patch_size": 32,
}
_BLOCK_EPSILON = 1e-6


class Siglip:
    """Its weights, under transformers' names."""

    def __init__(self, vision: WeightLoader) -> None:
        config = vision.checkpoint.config_section("vision_config", SIGLIP_DEFAULTS)
        hidden, heads, patch = config["hidden_size"], config["num_attention_heads"], config["patch_size"]
        self.shape = Shape.split(hidden, config["intermediate_size"], heads)
        self.edge, self.patch, self.epsilon = int(config["image_size"]), int(patch), config["layer_norm_eps"]
        self.side = self.edge // self.patch
        self.embedding = load_patch_embedding(vision.child("embeddings.patch_embedding"), hidden, patch)
        self._positions = vision.embedding(
            "embeddings.position_embedding", (config["image_size"] // patch) ** 2, hidden
        )
        activation = get_activation(config["hidden_act"])
        self.layers = [
            self._layer(vision.child(f"encoder.layers.{index}"), activation)
            for index in range(config["num_hidden_layers"])
        ]

    def positions(self, rows: int, columns: int) -> Tensor:
        """Not simply 0, 1, 2...: the model buckets float32 fractions, whose rounding shows at some sizes."""
        edges = torch.arange(1 / self.side, 1.0, 1 / self.side)
        down, across = (
            torch.bucketize(torch.arange(count).float() * (1.0 / torch.tensor(count)), edges, right=True)
            for count in (rows, columns)
        )
        return self._positions[torch.flatten(down[:, None] * self.side + across)]

    def _layer(self, layer: WeightLoader, activation: Activation) -> Layer:
        hidden, intermediate = self.shape.hidden, self.shape.intermediate
        qkv = layer.child("self_attn").linear({"q_proj": hidden, "k_proj": hidden, "v_proj": hidden}, hidden)
        return Layer(
            layer.layer_norm("layer_norm1", hidden, self.epsilon),
            Attention(qkv, hidden),
            layer.linear({"self_attn.out_proj": hidden}, hidden),
            layer.layer_norm("layer_norm2", hidden, self.epsilon),
            layer.linear({"mlp.fc1": intermediate}, hidden, activation),
            layer.linear({"mlp.fc2": hidden}, intermediate),
        )


def load_block(block: WeightLoader, shape: Shape, activation: Activation) -> Layer:
    """Under timm's names. A gated one has RMS norms."""
    hidden, norm = shape.hidden, block_norm(block, activation)
    if activation is Activation.SWIGLU:
        up, down = load_mlp(block.child("mlp"), hidden, shape.intermediate)
    else:
        up = block.linear({"mlp.fc1": shape.intermediate}, hidden, activation)
        down = block.linear({"mlp.fc2": hidden}, shape.intermediate)
    attention = Attention(block.linear({"attn.qkv": 3 * hidden}, hidden), hidden)
    return Layer(
        norm("norm1", hidden),
        attention,
        block.linear({"attn.proj": hidden}, hidden),
        norm("norm2", hidden),
        up,
        down,
    )


def block_norm(loader: WeightLoader, activation: Activation) -> Callable[[str, int], Norm]:
    load = loader.rms_norm if activation is Activation.SWIGLU else loader.layer_norm
    return lambda name, width: load(name, width, _BLOCK_EPSILON)


def load_patch_embedding(layer: WeightLoader, hidden: int, patch: int) -> Linear:
    return layer.unquantized.pack(
        [layer.tensor("weight", hidden, 3, patch, patch).flatten(1)], layer.tensor("bias", hidden)
    )


def patches_of(pixels: Tensor, size: int) -> Tensor:
    """[..., channels, height, width] as [..., rows, columns, values]. A part of a patch is dropped."""
    return pixels.unfold(-2, size, size).unfold(-2, size, size).movedim(-5, -3).flatten(-3)


def apply(kernels: Kernels, x: Tensor, *steps: Linear | Norm) -> Tensor:
    for step in steps:
        x, out = (
            x.contiguous(),
            x.new_empty(len(x), step.out_features if isinstance(step, Linear) else x.shape[1]),
        )
        if isinstance(step, Linear):
            kernels.linear(x, step, out)
        else:
            kernels.norm(x, step, out)
        x = out
    return x
