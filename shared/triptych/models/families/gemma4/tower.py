"""Gemma 4's vision tower: a ViT over a whole image, with learned and rotary 2-D positions, then pooling."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych.core.errors import StartupError
from triptych.models.families.gemma4.embedder import MultimodalEmbedder
from triptych.models.families.gemma4.patches import add_positions, patchify_channels_last, pixel_values_spec
from triptych.models.families.gemma4.vision_config import vision_config
from triptych.models.families.gemma4.vision_layer import VisionLayer, vision_layer_spec
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.rotary import inverse_frequencies
from triptych.models.towers.interface import Tower, TowerInputs, TowerPass
from triptych.models.towers.transformer import VariableLengthTransformer, apply_layers_in_chunks

_DEFAULT_ROPE_THETA = 100.0


class Gemma4VisionTower(Tower):
    """Encodes "pixel_values" of [1, 3, height, width]. A square of patches is averaged into each token."""

    max_num_seqs = 1

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        hidden_size = config["hidden_size"]
        self._kernels = loader.kernels
        self._patch_size = int(config["patch_size"])
        self._pool_size = int(config["pooling_kernel_size"])
        self._inv_freq = _inverse_frequencies(config)
        self.input_specs = {"pixel_values": pixel_values_spec(loader.checkpoint)}

        tower = loader.child("vision_tower")
        patch_embedder = tower.child("patch_embedder").unquantized
        self._patch_embedding = patch_embedder.linear(
            {"input_proj": hidden_size}, 3 * config["patch_size"] ** 2
        )
        num_positions = config["position_embedding_size"]
        self._position_table = patch_embedder.table("position_embedding_table", 2, num_positions, hidden_size)
        self._transformer = VariableLengthTransformer(
            tower.child("encoder.layers"),
            vision_layer_spec(config),
            hidden_size=hidden_size,
            groups=[0] * config["num_hidden_layers"],
            load_layer=functools.partial(VisionLayer, is_clipped=bool(config.get("use_clipped_linears"))),
        )
        self._standardization = []
        if config.get("standardize"):
            self._standardization = [
                tower.tensor(name, hidden_size).to(self._kernels.device, torch.float32, copy=True)
                for name in ("std_bias", "std_scale")
            ]
        self._embedder = MultimodalEmbedder(
            loader.child("embed_vision"),
            hidden_size,
            family.language_model.hidden_size,
            config["rms_norm_eps"],
        )

    def seq_len(self, inputs: TowerInputs) -> int:
        height, width = inputs["pixel_values"].shape[-2:]
        return height * width // self._patch_size**2

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        kernels = self._kernels
        [item] = items
        [pixels] = item["pixel_values"]
        centered = (2 * pixels.float() - 1).to(kernels.device, kernels.dtype)
        patches = patchify_channels_last(centered, self._patch_size)
        num_rows, num_columns, _ = patches.shape
        hidden_states = yield from apply_layers_in_chunks(
            kernels, patches.flatten(0, 1), self._patch_embedding
        )
        del centered, patches

        grid = hidden_states.view(num_rows, num_columns, -1)
        add_positions(grid, *self._position_table)
        rope_table = self._rope_table(num_rows, num_columns)
        yield from self._transformer.forward(hidden_states, [[len(hidden_states)]], rope_table)
        return [self._embedder(self._pool(grid))]

    def _rope_table(self, num_rows: int, num_columns: int) -> Tensor:
        """Returns [num_patches, head_dim] cosines and sines. The column's angles precede the row's."""
        rows_and_columns = torch.cartesian_prod(torch.arange(num_rows), torch.arange(num_columns))
        angles = (rows_and_columns.flip(1)[..., None] * self._inv_freq).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], dim=1).to(self._kernels.device, self._kernels.dtype)

    def _pool(self, grid: Tensor) -> Tensor:
        """Turns [rows, columns, hidden_size] patches into [num_tokens, hidden_size] features."""
        hidden_size = grid.shape[2]
        pooled = functional.avg_pool2d(grid.float().movedim(2, 0), self._pool_size)
        # Still in float32, since the scaled features can exceed float16's range until they are standardized.
        features: Tensor = pooled.flatten(1).T * hidden_size**0.5
        if self._standardization:
            bias, scale = self._standardization
            features = (features - bias) * scale
        return features.to(self._kernels.dtype)


def _inverse_frequencies(config: Mapping[str, Any]) -> Tensor:
    """The [head_dim // 4] angles for each row or column."""
    parameters = config.get("rope_parameters") or {}
    # Published configs call the axial embedding "default".
    rope_type = parameters.get("rope_type", "axial")
    if rope_type not in ("axial", "default"):
        raise StartupError(f"config.json names the rope type {rope_type!r} for the tower; supported: axial")
    if config["head_dim"] % 4:
        raise ValueError("vision_config.head_dim must be a multiple of 4")
    theta = parameters.get("rope_theta") or config.get("rope_theta") or _DEFAULT_ROPE_THETA
    return inverse_frequencies({"rope_theta": theta}, config["head_dim"] // 2)
