"""DeepSeek-VL2's tower: SigLIP and an MLP projector over each view, then the views joined as one grid.

An image has a global view, which is the whole image at the size of a crop, and a grid of local views (crops).
"""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import Activation
from triptych.models.families.deepseek_vl2 import MERGE_SIZE, vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass
from triptych.models.towers.transformer import FixedLengthTransformer, apply_layers
from triptych.models.towers.vit import TIMM_NORM_EPS, load_patch_embedding, patchify, timm_layer, vit_mlp


class DeepseekTower(Tower):
    """Encodes "pixel_values" of [1, 3, (1 + rows) * image_size, columns * image_size].

    The tensor is a grid of views. Its first row begins with the global view, and the rest are the crops.
    """

    max_num_seqs = 1

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        hidden_size = config["width"]
        patch_size = config["patch_size"]
        patches_per_view = (config["image_size"] // patch_size) ** 2
        self._kernels = loader.kernels
        self._view_size = int(config["image_size"])
        self._patch_size = int(patch_size)
        pixel_values = InputSpec(
            min_shape=(3, 2 * self._view_size, self._view_size),
            max_shape=(3, 4 * self._view_size, 3 * self._view_size),
            size_multiple=self._view_size,
        )
        self.input_specs = {"pixel_values": pixel_values}

        vision = loader.child("vision")
        self._patch_embedding = load_patch_embedding(
            vision.child("patch_embed.proj"), hidden_size, patch_size
        )
        self._positions = vision.parameter("pos_embed", 1, patches_per_view, hidden_size)[0]
        mlp = vit_mlp(int(hidden_size * config["mlp_ratio"]), "gelu_pytorch_tanh")
        self._transformer = FixedLengthTransformer(
            vision.child("blocks"),
            timm_layer(hidden_size, config["heads"], mlp),
            num_layers=config["layers"],
            hidden_size=hidden_size,
            final_norm=vision.layer_norm("norm", hidden_size, TIMM_NORM_EPS),
            seq_len=patches_per_view,
            max_tokens=max_tokens,
        )

        text_size = family.language_model.hidden_size
        self._projector = (
            loader.linear({"projector.layers.0": text_size}, hidden_size * MERGE_SIZE**2, Activation.GELU),
            loader.linear({"projector.layers.2": text_size}, text_size),
        )
        self._image_newline = loader.parameter("image_newline", text_size)
        self._view_separator = loader.parameter("view_seperator", text_size)

    def seq_len(self, inputs: TowerInputs) -> int:
        """The number of patches in all the views of an image."""
        height, width = inputs["pixel_values"].shape[-2:]
        num_crops = (height // self._view_size - 1) * (width // self._view_size)
        return (1 + num_crops) * self._transformer.seq_len

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        [item] = items
        [pixels] = item["pixel_values"]
        pixels = pixels.to(self._kernels.device, self._kernels.dtype)
        size = self._view_size
        view_grid = pixels.unfold(1, size, size).unfold(2, size, size).movedim(0, 2)
        global_view = view_grid[0, :1]
        crop_grid = view_grid[1:]
        views = torch.cat([global_view, crop_grid.flatten(0, 1)])

        outputs = []
        for batch in views.split(self._transformer.max_num_seqs):
            output = yield from self._encode_views(batch)
            outputs.append(output)
        tokens_by_view = torch.cat(outputs)

        # The crops' tokens are laid side by side, as [token rows, token columns, text_size] of the image.
        crop_tokens = tokens_by_view[1:].unflatten(0, crop_grid.shape[:2])
        local_tokens = crop_tokens.transpose(1, 2).flatten(0, 1).flatten(1, 2)
        parts = [
            self._flatten_with_newlines(tokens_by_view[0]),
            self._view_separator[None],
            self._flatten_with_newlines(local_tokens),
        ]
        return [torch.cat(parts)]

    def _encode_views(self, views: Tensor) -> Generator[None, None, Tensor]:
        """Encodes [num_views, 3, size, size] pixels as [num_views, token rows, token columns, text_size]."""
        patches = patchify(views, self._patch_size)
        hidden_states = self._positions.repeat(len(views), 1)
        self._kernels.linear(patches.flatten(0, 2), self._patch_embedding, hidden_states, add=True)
        yield from self._transformer.forward(hidden_states)

        feature_maps = hidden_states.unflatten(0, patches.shape[:3]).movedim(3, 1)
        padding = -patches.shape[1] % MERGE_SIZE
        merged = patchify(functional.pad(feature_maps, (0, padding, 0, padding)), MERGE_SIZE)
        embeddings = apply_layers(self._kernels, merged.flatten(0, 2), *self._projector)
        return embeddings.view(*merged.shape[:3], -1)

    def _flatten_with_newlines(self, grid: Tensor) -> Tensor:
        """Flattens [rows, columns, text_size] tokens, with the newline embedding after each row."""
        newlines = self._image_newline.expand(len(grid), 1, -1)
        return torch.cat([grid, newlines], dim=1).flatten(0, 1)
