"""Parts of any vision transformer (ViT): patches, their embedding, and a layer under timm's tensor names."""

from torch import Tensor

from triptych.kernels.interface import Linear
from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec

TIMM_NORM_EPS = 1e-6


def patchify(pixels: Tensor, patch_size: int) -> Tensor:
    """Cuts [..., channels, height, width] into [..., rows, columns, channels * patch_size ** 2].

    Pixels at the right and bottom edges that do not fill a patch are dropped.
    """
    patches = pixels.unfold(-2, patch_size, patch_size).unfold(-2, patch_size, patch_size)
    return patches.movedim(-5, -3).flatten(-3)


def load_patch_embedding(loader: WeightLoader, hidden_size: int, patch_size: int) -> Linear:
    """Loads the Conv2d that embeds RGB patches, as a linear layer over the output of `patchify`."""
    weight = loader.tensor("weight", hidden_size, 3, patch_size, patch_size)
    bias = loader.tensor("bias", hidden_size)
    return loader.unquantized.pack([weight.flatten(1)], bias)


def timm_layer(hidden_size: int, num_heads: int, mlp: MLPSpec, *, is_layer_norm: bool = True) -> LayerSpec:
    """Describes a layer with the tensor names of timm's ViT block, whose q, k and v are one tensor."""
    return LayerSpec(
        mixer_norm=NormSpec("norm1", TIMM_NORM_EPS, is_layer_norm),
        mixer=AttentionSpec.multi_head(
            hidden_size, num_heads, name="attn", qkv_names=("qkv",), output_name="proj"
        ),
        mlp_norm=NormSpec("norm2", TIMM_NORM_EPS, is_layer_norm),
        mlp=mlp,
    )


def vit_mlp(intermediate_size: int, activation: str) -> MLPSpec:
    """Describes the ungated MLP of a ViT layer, which has the same names in timm and in transformers."""
    return MLPSpec(intermediate_size, activation, gate_name=None, up_name="mlp.fc1", down_name="mlp.fc2")
