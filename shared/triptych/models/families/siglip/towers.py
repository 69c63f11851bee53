"""SigLIP's towers: an image is pooled by attention, and a padded text is read at its last position."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.errors import invalid
from triptych.models.families.siglip import max_num_patches, text_config, vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.mlp import MLP
from triptych.models.towers.clip_text import ClipTextModel
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass, split_by_item
from triptych.models.towers.packed import PackedTransformer
from triptych.models.towers.siglip import SiglipVisionModel, siglip_layer
from triptych.models.towers.text import TextTower
from triptych.models.towers.transformer import apply_layers
from triptych.models.towers.vit import vit_mlp


class SiglipTextTower(TextTower):
    """A bidirectional transformer and its head."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        super().__init__(family, max_tokens)
        config = text_config(family.checkpoint)
        loader = loader.child("text_model")
        self._kernels = loader.kernels
        self._model = ClipTextModel(loader, config, self, is_causal=False)
        self._head = loader.unquantized.linear(
            {"head": family.language_model.hidden_size}, config["hidden_size"]
        )

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, seq_lens: list[int]
    ) -> Generator[None, None, Tensor]:
        pooled = yield from self._model.forward(input_ids, seq_lens, [-1] * len(seq_lens))
        return apply_layers(self._kernels, pooled, self._head)


class AttentionPoolingHead:
    """One learned query that attends to an image's patches, followed by a residual MLP."""

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        hidden_size = config["hidden_size"]
        size = int(hidden_size)
        self._kernels = loader.kernels
        self._num_heads = int(config["num_attention_heads"])
        weight = loader.tensor("attention.in_proj_weight", 3 * hidden_size, hidden_size)
        bias = loader.tensor("attention.in_proj_bias", 3 * hidden_size).float()
        probe = loader.tensor("probe", 1, 1, hidden_size).float().flatten()
        query = (weight[:size].float() * probe).sum(dim=1) + bias[:size]
        scale = (size // self._num_heads) ** -0.5
        self._query = (query * scale).view(self._num_heads, -1).to(self._kernels.device)
        self._kv_proj = loader.pack([weight[size:]], bias[size:])
        loader = loader.unquantized
        self._out_proj = loader.linear({"attention.out_proj": hidden_size}, hidden_size)
        self._norm = loader.layer_norm("layernorm", hidden_size, config["layer_norm_eps"])
        self._mlp = MLP(loader, vit_mlp(config["intermediate_size"], config["hidden_act"]), hidden_size)

    def forward(self, hidden_states: Tensor, seq_lens: Sequence[int]) -> Tensor:
        """Returns [num_images, hidden_size] for the packed [num_patches, hidden_size] of some images."""
        keys_and_values = apply_layers(self._kernels, hidden_states, self._kv_proj)
        attended = torch.stack([self._attend(image) for image in keys_and_values.split_with_sizes(seq_lens)])
        pooled = apply_layers(self._kernels, attended.to(hidden_states.dtype), self._out_proj)
        return pooled + apply_layers(
            self._kernels, pooled, self._norm, self._mlp.up_proj, self._mlp.down_proj
        )

    def _attend(self, keys_and_values: Tensor) -> Tensor:
        # Without a matrix product, whose library may round by the address of an image in its batch.
        keys, values = keys_and_values.float().unflatten(1, (2, self._num_heads, -1)).unbind(1)
        weights = (keys * self._query).sum(dim=2).softmax(dim=0)
        attended: Tensor = (weights[..., None] * values).sum(dim=0).flatten()
        return attended


class SiglipImageTower(Tower):
    """The vision transformer for square images of one size."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(family.checkpoint)
        self._model = SiglipVisionModel(loader.child("vision_model"), config, max_tokens)
        self._head = AttentionPoolingHead(loader.child("vision_model.head"), config)
        self.input_specs = self._model.input_specs
        self.max_num_seqs = self._model.max_num_seqs

    def seq_len(self, inputs: TowerInputs) -> int:
        return self._model.num_patches

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        features = yield from self._model.forward(items)
        pooled = self._head.forward(features.flatten(0, 2), [self._model.num_patches] * len(features))
        return split_by_item(pooled[:, None], items)


class NaFlexImageTower(Tower):
    """The vision transformer for any grid of patches, to which it scales its position embeddings."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(family.checkpoint)
        hidden_size = config["hidden_size"]
        loader = loader.child("vision_model")
        self._kernels = loader.kernels
        self._patch_size = int(config["patch_size"])
        self._max_num_patches = max_num_patches(family.checkpoint)
        self.max_num_seqs = max(max_tokens // self._max_num_patches, 1)
        patch_shape = (3, self._patch_size, self._patch_size)
        max_shape = (3, self._patch_size, self._patch_size * self._max_num_patches)
        self.input_specs = {"pixel_values": InputSpec(patch_shape, max_shape, self._patch_size)}

        tables = loader.child("embeddings").unquantized
        self._patch_embedding = tables.linear({"patch_embedding": hidden_size}, 3 * config["patch_size"] ** 2)
        positions = tables.embedding("position_embedding", config["num_patches"], hidden_size)
        self._position_grid = positions.float().T.unflatten(1, (math.isqrt(len(positions)), -1))
        self._transformer = PackedTransformer(
            loader.child("encoder.layers"),
            siglip_layer(config),
            num_layers=config["num_hidden_layers"],
            hidden_size=hidden_size,
            max_tokens=self.max_num_seqs * self._max_num_patches,
            max_num_seqs=self.max_num_seqs,
        )
        self._final_norm = loader.layer_norm("post_layernorm", hidden_size, config["layer_norm_eps"])
        self._head = AttentionPoolingHead(loader.child("head"), config)

    def seq_len(self, inputs: TowerInputs) -> int:
        return math.prod(inputs["pixel_values"].shape[2:]) // self._patch_size**2

    def check_inputs(self, inputs: TowerInputs) -> None:
        super().check_inputs(inputs)
        if self.seq_len(inputs) > self._max_num_patches:
            raise invalid("input", f"the tower takes at most {self._max_num_patches} patches")

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        images = [self._embed(pixels) for item in items for pixels in item["pixel_values"]]
        seq_lens = list(map(len, images))
        hidden_states = torch.cat(images)
        yield from self._transformer.forward(hidden_states, seq_lens)
        pooled = self._head.forward(apply_layers(self._kernels, hidden_states, self._final_norm), seq_lens)
        return split_by_item(pooled[:, None], items)

    def _embed(self, pixels: Tensor) -> Tensor:
        """Returns the [num_patches, hidden_size] input of the first layer for [3, height, width] pixels."""
        kernels = self._kernels
        size = self._patch_size
        # This patch embedding takes a patch's channels last.
        patches = pixels.to(kernels.device, kernels.dtype).unfold(1, size, size).unfold(2, size, size)
        patches = patches.movedim(0, -1)
        positions = functional.interpolate(
            self._position_grid[None], patches.shape[:2], mode="bilinear", antialias=True
        )
        embeddings = apply_layers(kernels, patches.flatten(2).flatten(0, 1), self._patch_embedding)
        return embeddings.add_(positions[0].flatten(1).T)
