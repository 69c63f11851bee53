"""CLIP's towers: an image is read at its class token, and a text at its end token."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from triptych.models.families.clip import text_config, vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.clip_text import ClipTextModel
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass, split_by_item
from triptych.models.towers.siglip import siglip_layer
from triptych.models.towers.text import TextTower
from triptych.models.towers.transformer import FixedLengthTransformer, apply_layers
from triptych.models.towers.vit import patchify

_LEGACY_EOS_TOKEN_ID = 2
"""The wrong id in the first published configs, whose end token is the highest of the vocabulary."""


class ClipTextTower(TextTower):
    """A causal transformer and its projection."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        super().__init__(family, max_tokens)
        config = text_config(family.checkpoint)
        self._kernels = loader.kernels
        self._eos_token_id = int(config["eos_token_id"])
        if self._eos_token_id == _LEGACY_EOS_TOKEN_ID:
            self._eos_token_id = family.vocab_size - 1
        self._model = ClipTextModel(loader.child("text_model"), config, self, is_causal=True)
        width = family.language_model.hidden_size
        self._projection = loader.unquantized.linear({"text_projection": width}, config["hidden_size"])

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, seq_lens: list[int]
    ) -> Generator[None, None, Tensor]:
        end_positions = [self._end_position(text.tolist()) for text in input_ids.split_with_sizes(seq_lens)]
        pooled = yield from self._model.forward(input_ids, seq_lens, end_positions)
        return apply_layers(self._kernels, pooled, self._projection)

    def _end_position(self, token_ids: list[int]) -> int:
        return token_ids.index(self._eos_token_id) if self._eos_token_id in token_ids else -1


class ClipImageTower(Tower):
    """A vision transformer with a class token, and its projection."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(family.checkpoint)
        hidden_size = config["hidden_size"]
        eps = config["layer_norm_eps"]
        self._kernels = loader.kernels
        self._patch_size = config["patch_size"]
        seq_len = (config["image_size"] // self._patch_size) ** 2 + 1

        model = loader.child("vision_model")
        tables = model.child("embeddings")
        weight = tables.tensor("patch_embedding.weight", hidden_size, 3, self._patch_size, self._patch_size)
        self._patch_embedding = tables.unquantized.pack([weight.flatten(1)])
        self._class_embedding = tables.parameter("class_embedding", hidden_size)
        self._positions = tables.parameter("position_embedding.weight", seq_len, hidden_size)
        self._first_norm = model.layer_norm("pre_layrnorm", hidden_size, eps)
        self._transformer = FixedLengthTransformer(
            model.child("encoder.layers"),
            siglip_layer(config),
            num_layers=config["num_hidden_layers"],
            hidden_size=hidden_size,
            final_norm=model.layer_norm("post_layernorm", hidden_size, eps),
            seq_len=seq_len,
            max_tokens=max_tokens,
        )
        width = family.language_model.hidden_size
        self._projection = loader.unquantized.linear({"visual_projection": width}, hidden_size)
        image_size = int(config["image_size"])
        self.input_specs = {"pixel_values": InputSpec.fixed(3, image_size, image_size)}
        self.max_num_seqs = self._transformer.max_num_seqs

    def seq_len(self, inputs: TowerInputs) -> int:
        return self._transformer.seq_len

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        kernels = self._kernels
        pixels = torch.cat([item["pixel_values"].to(kernels.device, kernels.dtype) for item in items])
        patches = patchify(pixels, int(self._patch_size)).flatten(0, 2)
        patch_embeddings = apply_layers(kernels, patches, self._patch_embedding).unflatten(
            0, (len(pixels), -1)
        )
        class_embeddings = self._class_embedding.expand(len(pixels), 1, -1)
        embeddings = torch.cat([class_embeddings, patch_embeddings], dim=1) + self._positions
        hidden_states = apply_layers(kernels, embeddings.flatten(0, 1), self._first_norm)
        yield from self._transformer.forward(hidden_states)
        projected = apply_layers(kernels, hidden_states[:: self._transformer.seq_len], self._projection)
        return split_by_item(projected[:, None], items)
