"""The SigLIP image encoder, under transformers' tensor names and config fields."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import AttentionSpec, LayerSpec, NormSpec
from triptych.models.towers.interface import InputSpec, TowerInputs
from triptych.models.towers.transformer import FixedLengthTransformer
from triptych.models.towers.vit import load_patch_embedding, patchify, vit_mlp


class SiglipEmbeddings:
    """SigLIP's patch embedding and its table of learned position embeddings."""

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        hidden_size = config["hidden_size"]
        grid_size = config["image_size"] // config["patch_size"]
        self.patch_size = int(config["patch_size"])
        # The number of patches along each side of a full-sized image.
        self.grid_size = int(grid_size)
        self.patch_embedding = load_patch_embedding(
            loader.child("patch_embedding"), hidden_size, config["patch_size"]
        )
        self.position_embedding = loader.embedding("position_embedding", grid_size**2, hidden_size)

    def bucketized_positions(self, num_rows: int, num_columns: int) -> Tensor:
        """Returns Idefics3's [num_rows * num_columns, hidden_size] position embeddings for a patch grid.

        Even for a full grid the ids are not always 0, 1, 2...: the model buckets float32 fractions, whose
        rounding shows at some sizes.
        """
        boundaries = torch.arange(1 / self.grid_size, 1.0, 1 / self.grid_size)

        def bucketize(count: int) -> Tensor:
            fractions = torch.arange(count).float() * (1.0 / torch.tensor(count))
            return torch.bucketize(fractions, boundaries, right=True)

        position_ids = bucketize(num_rows)[:, None] * self.grid_size + bucketize(num_columns)
        return self.position_embedding[position_ids.flatten()]


class SiglipVisionModel:
    """SigLIP over square images of the config's size: embeddings, layers and the final norm."""

    def __init__(
        self,
        loader: WeightLoader,
        config: Mapping[str, Any],
        max_tokens: int,
        *,
        bucketize_positions: bool = False,
    ) -> None:
        """Loads the model for batches of `max_tokens` patches. `config` must have its defaults filled in."""
        self._kernels = loader.kernels
        self._embeddings = SiglipEmbeddings(loader.child("embeddings"), config)
        self.grid_size = self._embeddings.grid_size
        self.num_patches = self.grid_size**2
        self._positions = self._embeddings.position_embedding
        if bucketize_positions:
            self._positions = self._embeddings.bucketized_positions(self.grid_size, self.grid_size)
        self._transformer = FixedLengthTransformer(
            loader.child("encoder.layers"),
            siglip_layer(config),
            num_layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            final_norm=loader.layer_norm("post_layernorm", config["hidden_size"], config["layer_norm_eps"]),
            seq_len=self.num_patches,
            max_tokens=max_tokens,
        )
        image_size = int(config["image_size"])
        self.input_specs = {"pixel_values": InputSpec.fixed(3, image_size, image_size)}
        self.max_num_seqs = self._transformer.max_num_seqs

    def forward(self, items: Sequence[TowerInputs]) -> Generator[None, None, Tensor]:
        """Yields after each layer, and returns [num_seqs, grid_size, grid_size, hidden_size] features."""
        hidden_states = self._embed(items)
        yield from self._transformer.forward(hidden_states)
        return hidden_states.view(-1, self.grid_size, self.grid_size, hidden_states.shape[1])

    def _embed(self, items: Sequence[TowerInputs]) -> Tensor:
        """Returns the [num_seqs * num_patches, hidden_size] input of the first layer."""
        kernels = self._kernels
        pixels = torch.cat([item["pixel_values"].to(kernels.device, kernels.dtype) for item in items])
        patches = patchify(pixels, self._embeddings.patch_size).flatten(0, 2)
        hidden_states = self._positions.to(kernels.dtype).repeat(len(pixels), 1)
        kernels.linear(patches, self._embeddings.patch_embedding, hidden_states, add=True)
        return hidden_states


def siglip_layer(config: Mapping[str, Any]) -> LayerSpec:
    """Describes one layer of SigLIP."""
    eps = config["layer_norm_eps"]
    return LayerSpec(
        mixer_norm=NormSpec("layer_norm1", eps, is_layer_norm=True),
        mixer=AttentionSpec.multi_head(
            config["hidden_size"], config["num_attention_heads"], output_name="out_proj"
        ),
        mlp_norm=NormSpec("layer_norm2", eps, is_layer_norm=True),
        mlp=vit_mlp(config["intermediate_size"], config["hidden_act"]),
    )
