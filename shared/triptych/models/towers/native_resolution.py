"""What the towers of Qwen-VL and its relatives share: a ViT with 2D RoPE over a whole image of any size."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.rotary import inverse_frequencies
from triptych.models.llama import rope_parameters
from triptych.models.specs import LayerSpec, RopeSpec
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs
from triptych.models.towers.transformer import apply_layers_in_chunks
from triptych.models.towers.vit import patchify


@dataclass(frozen=True)
class PatchGrid:
    """An image's patches, and the order in which the layers take them."""

    num_rows: int
    num_columns: int
    order: Tensor
    """[num_patches] The patches' row-major indices. Those of one output token are adjacent."""


class NativeResolutionTower(Tower):
    """Takes "pixel_values" of [1, 3, height, width]. A square of patches makes one output token.

    A video's item has a group of frames for each color, so its shape is [1, 3 * frames, height, width].
    A subclass loads the layers and the merger, and runs them in `encode`.
    """

    max_num_seqs = 1

    def __init__(
        self, loader: WeightLoader, family: Family, config: Mapping[str, Any], *, has_patch_bias: bool
    ) -> None:
        """Loads the patch embedding under `loader`. `config` is the tower's."""
        hidden_size = config["hidden_size"]
        patch_size = config["patch_size"]
        self._kernels = loader.kernels
        self._patch_size = int(patch_size)
        self._merge_size = int(config["spatial_merge_size"])

        # The side of an output token in pixels.
        token_size = self._patch_size * self._merge_size
        max_patches = family.modalities["image"].tower.max_sequence_length
        max_size = max(round(max_patches**0.5) // self._merge_size, 2) * token_size
        pixel_values = InputSpec(
            min_shape=(3, token_size, token_size), max_shape=(3, max_size, max_size), size_multiple=token_size
        )
        self.input_specs = {"pixel_values": pixel_values}

        # The model takes an image as a video of equal frames, so the frames' weights can be summed.
        conv3d_weight = loader.tensor(
            "patch_embed.proj.weight", hidden_size, 3, config["temporal_patch_size"], patch_size, patch_size
        )
        bias = loader.tensor("patch_embed.proj.bias", hidden_size) if has_patch_bias else None
        image_embedding = loader.unquantized.pack([conv3d_weight.float().sum(dim=2).flatten(1)], bias)
        self._patch_embeddings = {3: image_embedding}
        """The patch embedding for each number of channels."""
        if "video" in family.modalities:
            video_embedding = loader.unquantized.pack([conv3d_weight.float().flatten(1)], bias)
            self._patch_embeddings[3 * int(config["temporal_patch_size"])] = video_embedding

        head_dim = hidden_size // config["num_heads"]
        self._rope = RopeSpec(head_dim, {"rope_theta": rope_parameters(config)["rope_theta"]})
        # Half of a head's angles follow the patch's row, and half its column.
        self._inv_freq = inverse_frequencies(self._rope.parameters, head_dim // 2)

    def check_inputs(self, inputs: TowerInputs) -> None:
        pixel_values = inputs.get("pixel_values")
        if (
            pixel_values is not None
            and pixel_values.dim() == 4
            and pixel_values.shape[1] in self._patch_embeddings
        ):
            inputs = {**inputs, "pixel_values": pixel_values[:, :3]}
        super().check_inputs(inputs)

    def seq_len(self, inputs: TowerInputs) -> int:
        height, width = inputs["pixel_values"].shape[-2:]
        return height * width // self._patch_size**2

    def _with_rope(self, layer: LayerSpec) -> LayerSpec:
        """Returns the layer with the rotary embedding whose table `_rope_table` makes."""
        return replace(layer, rope=self._rope)

    def _patch_grid(self, item: TowerInputs) -> PatchGrid:
        """Returns an item's grid of patches, with its output tokens in row-major order."""
        height, width = item["pixel_values"].shape[-2:]
        num_rows = height // self._patch_size
        num_columns = width // self._patch_size
        patch_indices = torch.arange(num_rows * num_columns).view(1, num_rows, num_columns)
        return PatchGrid(num_rows, num_columns, patchify(patch_indices, self._merge_size).flatten())

    def _embed_patches(self, item: TowerInputs, grid: PatchGrid) -> Generator[None, None, Tensor]:
        """Returns the [num_patches, hidden_size] embeddings of an item's patches, in the grid's order."""
        kernels = self._kernels
        [pixels] = item["pixel_values"]
        patches = patchify(pixels.to(kernels.device, kernels.dtype), self._patch_size)
        patches = patches.flatten(0, 1)[grid.order]
        return (yield from apply_layers_in_chunks(kernels, patches, self._patch_embeddings[len(pixels)]))

    def _rope_table(self, grid: PatchGrid) -> Tensor:
        """Returns the [num_patches, head_dim] cosines and sines of the patches, in the grid's order."""
        row_angles = torch.outer((grid.order // grid.num_columns).float(), self._inv_freq)
        column_angles = torch.outer((grid.order % grid.num_columns).float(), self._inv_freq)
        angles = torch.cat([row_angles, column_angles], dim=1)
        return torch.cat([angles.cos(), angles.sin()], dim=1).to(self._kernels.device, self._kernels.dtype)
