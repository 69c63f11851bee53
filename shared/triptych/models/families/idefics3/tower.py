"""Idefics3's tower: SigLIP over each crop, a pixel shuffle and a linear projector."""

from collections.abc import Sequence

from torch import Tensor

from triptych.models.families.idefics3 import scale_factor, vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.interface import Tower, TowerInputs, TowerPass, split_by_item
from triptych.models.towers.siglip import SiglipVisionModel
from triptych.models.towers.transformer import apply_layers


class Idefics3Tower(Tower):
    """Encodes "pixel_values" of [num_crops, 3, image_size, image_size]."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        self._kernels = loader.kernels
        self._siglip = SiglipVisionModel(
            loader.child("model.vision_model"), config, max_tokens, bucketize_positions=True
        )
        self._scale_factor = scale_factor(loader.checkpoint)
        self._projector = loader.linear(
            {"model.connector.modality_projection.proj": family.language_model.hidden_size},
            config["hidden_size"] * self._scale_factor**2,
        )
        self.input_specs = self._siglip.input_specs
        self.max_num_seqs = self._siglip.max_num_seqs

    def seq_len(self, inputs: TowerInputs) -> int:
        return self._siglip.num_patches

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        features = yield from self._siglip.forward(items)
        embeddings = apply_layers(self._kernels, self._pixel_shuffle(features), self._projector)
        return split_by_item(embeddings.view(len(features), -1, embeddings.shape[1]), items)

    def _pixel_shuffle(self, features: Tensor) -> Tensor:
        """Concatenates each square of `scale_factor` patches a side into one token.

        Takes [num_crops, rows, columns, hidden_size], and returns [num_tokens, hidden_size * scale ** 2].
        """
        scale = int(self._scale_factor)
        _, _, num_columns, hidden_size = features.shape
        squares = features.view(-1, scale, num_columns // scale, scale, hidden_size).transpose(1, 2)
        return squares.reshape(-1, hidden_size * scale**2)
