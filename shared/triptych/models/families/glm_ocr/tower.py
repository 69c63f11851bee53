"""GLM-OCR's tower: a ViT with normed queries and keys, a convolution that merges patches, and an MLP."""

from collections.abc import Sequence
from dataclasses import replace

from torch.nn import functional

from triptych.models.families.glm_ocr import vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.specs import AttentionSpec, MLPSpec, NormSpec
from triptych.models.towers.interface import TowerInputs, TowerPass
from triptych.models.towers.native_resolution import NativeResolutionTower
from triptych.models.towers.transformer import VariableLengthTransformer, apply_layers_in_chunks
from triptych.models.towers.vit import timm_layer

_MERGER_NORM_EPS = 1e-5
_MERGER_MLP_RATIO = 3


class GlmOcrTower(NativeResolutionTower):
    """The tower of GLM-OCR."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        loader = loader.child("visual")
        super().__init__(loader, family, config, has_patch_bias=True)
        hidden_size = config["hidden_size"]
        eps = config["rms_norm_eps"]

        mlp = MLPSpec(config["intermediate_size"], config["hidden_act"])
        layer = timm_layer(hidden_size, config["num_heads"], mlp)
        assert isinstance(layer.mixer, AttentionSpec)
        layer = replace(
            layer,
            mixer_norm=NormSpec("norm1", eps),
            mixer=replace(layer.mixer, qk_norms=(NormSpec("q_norm", eps), NormSpec("k_norm", eps))),
            mlp_norm=NormSpec("norm2", eps),
        )
        self._transformer = VariableLengthTransformer(
            loader.child("blocks"),
            self._with_rope(layer),
            hidden_size=hidden_size,
            groups=[0] * config["depth"],
        )

        out_size = family.language_model.hidden_size
        merge_size = config["spatial_merge_size"]
        conv_weight = loader.tensor("downsample.weight", out_size, hidden_size, merge_size, merge_size)
        conv_bias = loader.tensor("downsample.bias", out_size)
        merger = loader.child("merger")
        # These take a row for each token, in which its patches lie side by side.
        self._projection = (
            loader.rms_norm("post_layernorm", hidden_size, eps),
            loader.pack([conv_weight.movedim(1, -1).flatten(1)], conv_bias),
            merger.linear({"proj": out_size}, out_size),
            merger.layer_norm("post_projection_norm", out_size, _MERGER_NORM_EPS),
        )
        mlp_size = _MERGER_MLP_RATIO * out_size
        activation = get_activation(config["hidden_act"], gated=True)
        self._merger_mlp = (
            merger.linear({"gate_proj": mlp_size, "up_proj": mlp_size}, out_size, activation),
            merger.linear({"down_proj": out_size}, mlp_size),
        )

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        kernels = self._kernels
        [item] = items
        grid = self._patch_grid(item)
        hidden_states = yield from self._embed_patches(item, grid)
        yield from self._transformer.forward(hidden_states, [[len(hidden_states)]], self._rope_table(grid))

        merged = hidden_states.view(len(hidden_states) // self._merge_size**2, -1)
        projected = yield from apply_layers_in_chunks(kernels, merged, *self._projection)
        # In float32, the last bit of torch's GELU may depend on how its threads divide the tensor.
        activated = functional.gelu(projected.double()).to(kernels.dtype)
        embeddings = yield from apply_layers_in_chunks(kernels, activated, *self._merger_mlp)
        return [embeddings]
