"""Aria's tower: SigLIP over the patches that are not padding, then learned queries that attend to them."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from triptych.core.errors import invalid
from triptych.kernels.interface import Activation
from triptych.models.families.aria import queries_by_patches
from triptych.models.families.idefics3 import vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass
from triptych.models.towers.siglip import SiglipEmbeddings, siglip_layer
from triptych.models.towers.transformer import VariableLengthTransformer, apply_layers
from triptych.models.towers.vit import patchify

_PROJECTOR_NORM_EPS = 1e-5


class AriaTower(Tower):
    """Encodes "pixel_values" of [num_crops, 4, size, size]. The fourth channel is 0 on padding, else 1."""

    max_num_seqs = 1

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        self._kernels = loader.kernels
        self._embeddings = SiglipEmbeddings(loader.child("vision_tower.embeddings"), config)
        self._transformer = VariableLengthTransformer(
            loader.child("vision_tower.encoder.layers"),
            siglip_layer(config),
            hidden_size=config["hidden_size"],
            groups=[0] * config["num_hidden_layers"],
        )
        self._queries_by_patches = queries_by_patches(loader.checkpoint)
        self._projector = AriaProjector(
            loader.child("multi_modal_projector"),
            hidden_size=config["hidden_size"],
            num_heads=config["num_attention_heads"],
            max_queries=max(self._queries_by_patches.values()),
            text_size=family.language_model.hidden_size,
        )
        min_size = round(min(self._queries_by_patches) ** 0.5) * self._embeddings.patch_size
        max_size = round(max(self._queries_by_patches) ** 0.5) * self._embeddings.patch_size
        pixel_values = InputSpec(
            min_shape=(4, min_size, min_size), max_shape=(4, max_size, max_size), size_multiple=1
        )
        self.input_specs = {"pixel_values": pixel_values}

    def seq_len(self, inputs: TowerInputs) -> int:
        """The number of patches in each crop, with those that are padding."""
        height, width = inputs["pixel_values"].shape[-2:]
        patch_size = self._embeddings.patch_size
        return (height // patch_size) * (width // patch_size)

    def check_inputs(self, inputs: TowerInputs) -> None:
        """Also refuses a crop size for which the projector has no number of queries."""
        super().check_inputs(inputs)
        num_patches = self.seq_len(inputs)
        if num_patches not in self._queries_by_patches:
            supported = " or ".join(map(str, self._queries_by_patches))
            raise invalid("input", f"the tower takes crops of {supported} patches, not {num_patches}")

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        [item] = items
        [crop] = item["pixel_values"]
        hidden_states = self._embed(pixels=crop[:3], pixel_mask=crop[3:])
        yield from self._transformer.forward(hidden_states, seq_lens_by_group=[[len(hidden_states)]])
        num_queries = self._queries_by_patches[self.seq_len(item)]
        return [self._projector.forward(hidden_states, num_queries)]

    def _embed(self, pixels: Tensor, pixel_mask: Tensor) -> Tensor:
        """Returns [num_patches, hidden_size] for the top left patches of a crop, which are not padding."""
        kernels = self._kernels
        embeddings = self._embeddings
        patch_mask = patchify(pixel_mask, embeddings.patch_size).any(dim=2)
        num_rows = max(int(patch_mask[:, 0].sum()), 1)
        num_columns = max(int(patch_mask[0].sum()), 1)
        patches = patchify(pixels.to(kernels.device, kernels.dtype), embeddings.patch_size)
        patches = patches[:num_rows, :num_columns].flatten(0, 1)
        hidden_states = apply_layers(kernels, patches, embeddings.patch_embedding)
        hidden_states += embeddings.bucketized_positions(num_rows, num_columns)
        return hidden_states


class AriaProjector:
    """Cross-attention from learned queries to a crop's patches, then an MLP. Each query becomes a token."""

    def __init__(
        self, loader: WeightLoader, *, hidden_size: int, num_heads: int, max_queries: int, text_size: int
    ) -> None:
        self._kernels = loader.kernels
        self._num_heads = int(num_heads)
        self._queries = loader.parameter("query", max_queries, hidden_size)

        # Queries, keys and values each go through a norm, a projection, and nn.MultiheadAttention's own.
        attention = loader.child("cross_attn")
        weights = attention.tensor("multihead_attn.in_proj_weight", 3 * hidden_size, hidden_size).chunk(3)
        biases = attention.tensor("multihead_attn.in_proj_bias", 3 * hidden_size).chunk(3)
        q_norm = attention.layer_norm("layer_norm", hidden_size, _PROJECTOR_NORM_EPS)
        kv_norm = attention.layer_norm("layer_norm_kv", hidden_size, _PROJECTOR_NORM_EPS)
        norms = {"q_proj": q_norm, "k_proj": kv_norm, "v_proj": kv_norm}
        self._qkv_layers = []
        for (name, norm), weight, bias in zip(norms.items(), weights, biases, strict=True):
            projection = attention.linear({name: hidden_size}, hidden_size)
            self._qkv_layers.append((norm, projection, attention.pack([weight], bias)))

        self._output_layers = (
            attention.linear({"multihead_attn.out_proj": hidden_size}, hidden_size),
            attention.linear({"linear": hidden_size}, hidden_size),
            loader.layer_norm("layer_norm", hidden_size, _PROJECTOR_NORM_EPS),
            loader.linear({"feed_forward.linear_in": text_size}, hidden_size, Activation.GELU_TANH),
            loader.linear({"feed_forward.linear_out": text_size}, text_size),
        )

    def forward(self, features: Tensor, num_queries: int) -> Tensor:
        """Returns [num_queries, text_size] embeddings for [num_patches, hidden_size] features."""
        qkv_inputs = (self._queries[:num_queries], features, features)
        qkv = []
        for x, layers in zip(qkv_inputs, self._qkv_layers, strict=True):
            heads = apply_layers(self._kernels, x, *layers).unflatten(1, (self._num_heads, -1))
            qkv.append(heads.transpose(0, 1)[None])
        queries, keys, values = qkv
        [attn_output] = functional.scaled_dot_product_attention(queries, keys, values)
        return apply_layers(self._kernels, attn_output.transpose(0, 1).flatten(1), *self._output_layers)
