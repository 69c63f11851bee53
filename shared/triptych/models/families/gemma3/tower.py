"""Gemma 3's tower: SigLIP, average pooling to a fixed number of tokens, and a linear projector."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from triptych.models.families.gemma3 import gemma_norm, tokens_per_image, vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.interface import Tower, TowerInputs, TowerPass, split_by_item
from triptych.models.towers.siglip import SiglipVisionModel
from triptych.models.towers.transformer import apply_layers


class Gemma3Tower(Tower):
    """Encodes "pixel_values" of [1, 3, image_size, image_size]."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        hidden_size = config["hidden_size"]
        self._kernels = loader.kernels
        self._siglip = SiglipVisionModel(loader.child("vision_tower"), config, max_tokens)
        self.input_specs = self._siglip.input_specs
        self.max_num_seqs = self._siglip.max_num_seqs

        num_tokens = tokens_per_image(loader.checkpoint)
        grid_size = self._siglip.grid_size
        self._pool_size = grid_size // math.isqrt(num_tokens)
        if not self._pool_size or (grid_size // self._pool_size) ** 2 != num_tokens:
            raise ValueError(f"{grid_size**2} patches cannot be pooled to mm_tokens_per_image = {num_tokens}")

        projector = loader.child("multi_modal_projector")
        self._norm = projector.norm(gemma_norm("mm_soft_emb_norm", config["layer_norm_eps"]), hidden_size)
        weight = projector.tensor(
            "mm_input_projection_weight", hidden_size, family.language_model.hidden_size
        )
        self._projection = projector.unquantized.pack([weight.T])

    def seq_len(self, inputs: TowerInputs) -> int:
        return self._siglip.num_patches

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        features = yield from self._siglip.forward(items)
        # One image at a time, so that the order of a sum cannot depend on the batch.
        pooled = [functional.avg_pool2d(image.movedim(-1, 0), self._pool_size) for image in features]
        tokens = torch.stack(pooled).movedim(1, -1).flatten(0, 2)
        embeddings = apply_layers(self._kernels, tokens, self._norm, self._projection)
        return split_by_item(embeddings.view(len(features), -1, embeddings.shape[1]), items)
